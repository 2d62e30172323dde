"""Say what makes a baseline too large for a repository, and what would shrink it."""

from collections.abc import Iterator

import pyarrow.compute as pc

from accuracy_kit.records import store, token_steps
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import Record

LIMIT = 10**6
_AT_A_CADENCE = kinds_that(Is.at_a_cadence)


def warning_of(baseline: Record) -> list[str]:
    """Nothing up to the limit. Above it, the largest uses of room with their remedies, as many as it takes to fit."""
    left = baseline.path.stat().st_size
    if left <= LIMIT:
        return []
    lines = [f"the baseline has {_megabytes(left)}, which is above 1 MB, and git keeps every version of it"]
    for size, what, remedy in sorted(_uses(baseline, left), reverse=True):
        if left > LIMIT and size:
            lines.append(f"{what} take {_megabytes(size)}: {remedy}")
            left -= size
    if baseline.metadata.is_run and baseline.metadata.adapter != "reference":
        lines.append("a script with its own Recorder gives it the keys under `record` as arguments")
    return lines


def _uses(baseline: Record, total: int) -> Iterator[tuple[int, str, str]]:
    stored = store.column_bytes(baseline.path)
    tokens = round(stored["values"] * _tokens_share(baseline))
    sketches = stored["sketch"] if baseline.rows["sketch"].null_count < baseline.size else 0
    choice = token_steps.choice_of(baseline.metadata)
    if choice == "all":
        remedy = f"set {token_steps.as_setting([1])}"
    else:
        remedy = f"list {'fewer steps' if len(choice) > 1 else 'no step'} in {token_steps.KEY}"
    yield tokens, "the tokens' losses", f"{remedy}. Steps that are not listed keep hashes, which still show any change"
    yield sketches, "the sketches", "set record.sketches = false, unless you need --noise"
    yield total - tokens - sketches, f"the {baseline.size:,} records", _fewer_rows(baseline)


def _tokens_share(baseline: Record) -> float:
    """Of all exact values. A script may keep others, which the choice of steps does not touch."""
    lengths = pc.list_value_length(baseline.rows["values"]).fill_null(0).to_numpy()
    return float(lengths[baseline.is_of("token_loss")].sum() / max(lengths.sum(), 1))


def _fewer_rows(baseline: Record) -> str:
    if not baseline.metadata.is_run:
        return "bless a file with fewer steps" if baseline.has_steps else "bless a file with fewer tensors"
    if 2 * baseline.is_of(*_AT_A_CADENCE).sum() < baseline.size:
        return "run fewer steps, since most of them are inputs and losses, which every step has"
    return "raise record.every, narrow record.include, or run fewer steps"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
