"""Say how far apart two rows, tensors or values are."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.compare import distance
from accuracy_kit.compare.extents import Extent, Where
from accuracy_kit.compare.pairing import Difference, Differences, Row, rows_of
from accuracy_kit.records.schema import PRINTED
from accuracy_kit.reports.layout import count

_MOST_COPIES = 4
_NARROWEST_BLOCK = 4


def of_first(differences: Differences) -> list[str]:
    first = differences[0]
    if not any(row and row["replica"] for row in first):
        return _of_row(first)
    sides = {"the reference": differences.reference, "the run": differences.run}
    step, kind, name = (first.row[key] for key in ("step", "kind", "name"))
    copies = {
        label: rows_of(side, step, kind).filter(pc.field("name") == name).to_pylist() for label, side in sides.items()
    }
    whole = {row["digest"]: label for label, rows in copies.items() for row in rows if row["rank"] is None}
    return [line for label, rows in copies.items() for line in _of_copies(label, rows, whole)]


def _of_copies(side: str, rows: list[Row], whole: dict[str, str]) -> list[str]:
    """A line for each group of ranks that hold the same bits. `whole` has the side whose ranks agree, by its digest."""
    camps = defaultdict(list)
    for row in rows:
        camps[row["digest"]].append(row)
    lines = []
    for digest, camp in list(camps.items())[:_MOST_COPIES]:
        row, ranks = camp[0], ", ".join(str(row["rank"]) for row in camp[:8]) + (", ..." if len(camp) > 8 else "")
        if row["rank"] is None:
            lines.append(f"{side}: {_figures(row)}")
        else:
            figures = f"as in {whole[digest]}" if digest in whole else _figures(row)
            lines.append(f"{side}, {'ranks' if len(camp) > 1 else 'rank'} {ranks}: {figures}")
    if len(camps) > _MOST_COPIES:
        lines.append(f"and {count(len(camps) - _MOST_COPIES, 'other value')} in {side}")
    # Shards that have replicas take more than two ranks, and none of them is the whole.
    if len(rows) > 2 and rows[0]["value"] is None and not camps.keys() & whole.keys():
        lines.append("where the tensor is sharded, a rank's figures are those of its shard")
    return lines


def _figures(row: Row) -> str:
    if row["value"] is not None:
        return f"{row['value']:.9g}" if row["dtype"] == "float32" else repr(row["value"])
    sizes = "" if row["norm"] is None else f"norm {row['norm']:.7g}, largest {row['max_abs']:.7g}, "
    return f"{sizes}digest {row['digest'][:8]}"


@np.errstate(over="ignore")
def _of_row(difference: Difference) -> list[str]:
    run, reference = difference
    if not run or not reference:
        value = f", where it is {shown}" if (shown := distance.small_value(difference.row)) else ""
        return [f"only in the {'run' if run else 'reference'}{value}"]
    if run["name"] != reference["name"]:
        return [f"named {reference['name']} in the reference"]
    if small := distance.small_values(difference):
        dtypes = f" ({reference['dtype']} -> {run['dtype']})" if run["dtype"] != reference["dtype"] else ""
        return [f"{small['reference']} -> {small['run']}{dtypes}"]
    if (run["dtype"], run["shape"]) != (reference["dtype"], reference["shape"]):
        return [
            f"{reference['dtype']} {reference['shape']} -> {run['dtype']} {run['shape']}, which no tolerance admits"
        ]
    if run["kind"] != "input" and (scalar := distance.of_scalar(difference)):
        values = np.array([scalar["reference"], scalar["run"]])
        if run["dtype"] == PRINTED and np.array_equal(values.astype(np.float32), values, equal_nan=True):
            return [" -> ".join(map(str, values.astype(np.float32)))]  # as the log spells them
        return [of_values(scalar)]
    if any(row[key] is None for row in (run, reference) for key in ("norm", "max_abs")):
        return []
    labels = {"norm": "norm", "largest": "max_abs"}
    pairs = {label: (f"{reference[key]:.7g}", f"{run[key]:.7g}") for label, key in labels.items()}
    if all(before == after for before, after in pairs.values()):
        return [f"the bits differ, and the norm is {pairs['norm'][0]} on both sides"]
    return [", ".join(f"{label} {before} -> {after}" for label, (before, after) in pairs.items())]


def of_where(found: Where) -> list[str]:
    if not found.extents:
        return [f"throughout the tensor, of shape {found.shape}"] if found.shape else []
    large = "" if found.above is None else f"throughout, but by more than {found.above:.2g} "
    return [f"{large}only in these parts of the tensor, of shape {found.shape}:", *map(_of_extent, found.extents)]


def _of_extent(extent: Extent) -> str:
    spans, size = extent.spans, extent.size
    listed = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in spans)
    listed += ", ..." * (sum(last - first + 1 for first, last in spans) < extent.count)
    where = f"dimension {extent.dimension}{', if it goes sample by sample' * extent.is_folded}"
    line = f"{extent.name}{'s' * (extent.count > 1)} {listed} ({extent.count:,} of {size:,} in {where})"
    is_block = len(spans) == 1 and not size % extent.count and not spans[0][0] % extent.count
    if is_block and extent.count >= _NARROWEST_BLOCK and extent.name == "column":
        line += f", which is block {spans[0][0] // extent.count} of {size // extent.count}, such as a head or a shard"
    return line


def of_step_losses(reference: distance.StepLoss, run: distance.StepLoss) -> str:
    values = of_values({"reference": reference.value, "run": run.value, "ulps": None})
    if reference.value == run.value:
        values = f"{run.value:.9g} on both sides, from other parts"
    parts = []
    for words, counts in (
        ("summed over {} micro-batches", (reference.passes, run.passes)),
        ("averaged over {} ranks", (reference.ranks, run.ranks)),
    ):
        parts += [words.format(" -> ".join(map(str, dict.fromkeys(counts))))] * (max(counts) > 1)
    return f"{values} ({', '.join(parts)})"


def of_values(pair: dict[str, Any]) -> str:
    apart = "" if pair["ulps"] is None else f" ({pair['ulps']:,} ULP)"
    choices = (9,) if pair["ulps"] is None else (6, 9)
    digits = next(
        (digits for digits in choices if f"{pair['reference']:.{digits}g}" != f"{pair['run']:.{digits}g}"), 17
    )
    return f"{pair['reference']:.{digits}g} -> {pair['run']:.{digits}g}{apart}"
