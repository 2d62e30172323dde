"""Read a run's curves and each weight's updates off its rows, a few columns and a bounded table at a time."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.distance import step_losses
from accuracy_kit.records.schema import LOGGED_RATE, SKETCH, Record
from accuracy_kit.reports.thinning import greatest_of_each, width_of

_ROWS = 1 << 16
Curve = dict[int, float]


def curves(record: Record) -> dict[str, Curve]:
    rows = record.of_kind("loss", "grad_norm", "lr", columns=("step", "kind", "name", "rank", "value"))
    rows = rows.filter(pc.field("value").is_valid())
    losses, norms, rates = (rows.filter(pc.field("kind") == kind) for kind in ("loss", "grad_norm", "lr"))
    if not record.metadata.is_run:
        norms = _of_one_name(norms, "grad_norm")
    loss = {step: whole.value for step, whole in step_losses(losses).items()} or _greatest(_of_one_name(losses, "loss"))
    applied = rates.filter(pc.field("name") != LOGGED_RATE)
    rate = _greatest(applied if len(applied) else rates)
    found = {"loss": loss, "gradient norm": _gradient_norms(record, norms), "learning rate": rate}
    return {name: dict(sorted(curve.items())) for name, curve in found.items()}


def _of_one_name(rows: pa.Table, preferred: str) -> pa.Table:
    names = rows["name"].unique().to_pylist()
    return rows.filter(pc.field("name") == (preferred if preferred in names or not names else names[0]))


def _greatest(rows: pa.Table) -> Curve:
    steps, values = rows["step"].to_numpy(), rows["value"].to_numpy()
    kept = greatest_of_each(steps, values)
    return dict(zip(steps[kept].tolist(), values[kept].tolist(), strict=True))


def _gradient_norms(record: Record, norms: pa.Table) -> Curve:
    """Where a step has several norms, each is of a part. The gradients' own rows then give the whole."""
    stated = _greatest(norms)
    steps, counts = np.unique(norms["step"].to_numpy(), return_counts=True)
    whole = {step: stated[step] for step in steps[counts == 1].tolist()}
    if len(whole) >= record.metadata.steps - record.metadata.first_step:
        return whole
    squares = defaultdict[int, float](float)
    for rows in _tables(record, "grad", ("step", "norm", "non_finite", "replica")):
        # Replicas that disagree have a row each.
        terms = _norms(rows) ** 2 / np.where(rows["replica"].to_numpy(), record.metadata.ranks, 1)
        steps, places = np.unique(rows["step"].to_numpy(), return_inverse=True)
        for step, total in zip(steps.tolist(), np.bincount(places, terms).tolist(), strict=True):
            squares[step] += total
    return stated | {step: math.sqrt(total) for step, total in squares.items()} | whole


def _tables(record: Record, kind: str, columns: Collection[str]) -> Iterator[pa.Table]:
    for table in record.scan({"kind", *columns}):
        for start in range(0, len(table), _ROWS):
            if len(rows := table.slice(start, _ROWS).filter(pc.field("kind") == kind)):
                yield rows


def _norms(rows: pa.Table) -> np.ndarray:
    """A row's own is of its finite elements."""
    return np.where(rows["non_finite"].fill_null(0).to_numpy() > 0, np.nan, rows["norm"].fill_null(0).to_numpy())


def updates(record: Record) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each weight's name, some steps, and its change since its row before over its norm: each stretch's greatest.

    A sketch is linear and keeps lengths, so the difference of two is about as long as that of the weights.
    """
    metadata, numbers = record.metadata, dict[str, int]()
    width, masks = width_of(metadata.first_step + 1, metadata.steps), pa.array(metadata.masks, pa.string())
    latest, found = (np.zeros(0, np.int64), np.zeros((0, SKETCH))), []
    for rows in _tables(record, "weight", ("step", "name", "rank", "norm", "non_finite", "sketch")):
        if not len(rows := rows.filter(pc.field("sketch").is_valid() & ~pc.field("name").isin(masks))):
            continue
        owners = _numbered(rows, numbers)
        sketches = pc.list_flatten(pc.list_slice(rows["sketch"], 0, SKETCH)).to_numpy().reshape(-1, SKETCH)
        changes, latest = _changes(latest, owners, sketches)
        steps, norms = rows["step"].to_numpy().astype(np.int64), _norms(rows)
        with np.errstate(all="ignore"):
            ratios = np.where((changes == 0) & (norms == 0), 0, changes / norms)
        has_before = ~np.isnan(changes)
        found.append(_thinned(owners[has_before], steps[has_before], ratios[has_before], width))
        # Rows come by step, so folding them now and then keeps no more than a point for each weight and stretch.
        if sum(len(own[0]) for own in found[1:]) >= len(found[0][0]):
            found = [_thinned(*_joined(found), width)]
    if found:
        owners, steps, ratios = _thinned(*_joined(found), width)
        bounds = np.searchsorted(owners, np.arange(len(numbers) + 1))
        for name, start, end in zip(numbers, bounds, bounds[1:], strict=False):
            if end > start:
                yield name, steps[start:end], ratios[start:end]


def _numbered(rows: pa.Table, numbers: dict[str, int]) -> np.ndarray:
    ranks = pc.binary_join_element_wise(" (rank ", rows["rank"].cast(pa.string()), ")", "").fill_null("")
    labels = pc.binary_join_element_wise(rows["name"], ranks, "").combine_chunks().dictionary_encode()
    known = np.array([numbers.setdefault(label, len(numbers)) for label in labels.dictionary.to_pylist()])
    return known[labels.indices.to_numpy()]


def _changes(
    latest: tuple[np.ndarray, np.ndarray], owners: np.ndarray, sketches: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """How far each sketch is from its owner's before, or NaN for a first one; and each owner's last, for next time."""
    owners, sketches = np.concatenate([latest[0], owners]), np.concatenate([latest[1], sketches])
    order = np.argsort(owners, kind="stable")
    follows = np.diff(owners[order]) == 0
    changes = np.full(len(owners), np.nan)
    changes[order[1:][follows]] = np.linalg.norm(np.diff(sketches[order], axis=0)[follows], axis=1)
    last = order[np.append(~follows, True)]
    return changes[len(latest[0]) :], (owners[last], sketches[last])


_Points = tuple[np.ndarray, np.ndarray, np.ndarray]


def _joined(found: list[_Points]) -> _Points:
    owners, steps, ratios = map(np.concatenate, zip(*found, strict=True))
    return owners, steps, ratios


def _thinned(owners: np.ndarray, steps: np.ndarray, ratios: np.ndarray, width: int) -> _Points:
    kept = greatest_of_each((owners << 32) + steps // width, ratios)
    return owners[kept], steps[kept], ratios[kept]


def update_lines(record: Record, has_updates: bool) -> list[str]:
    """What a page must say of them."""
    if not record.metadata.is_run or record.metadata.steps <= record.metadata.first_step:
        return []
    options = record.metadata.profile.get("record", {})
    if not has_updates:
        remedy = "a smaller record.every" if options.get("sketches") else "--set record.sketches=true"
        return [f"not drawn, since no weight has a sketch at two steps. Make the run with {remedy}"]
    every = options.get("every", 1)
    span = f". Each is the change over {every:,} steps (record.every)" if every > 1 else ""
    return [f"estimated from the weights' sketches, typically to within a quarter{span}"]
