"""Say what a comparison found: where, how much, the likely cause and the next command."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accuracy_kit.cli import output
from accuracy_kit.cli.options import Format
from accuracy_kit.cli.sections import Section, as_markdown, count
from accuracy_kit.compare import distance
from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.pairing import Difference
from accuracy_kit.compare.verdict import Change, Comparison
from accuracy_kit.records import store
from accuracy_kit.records.held import Elements
from accuracy_kit.records.schema import Record

_MOST_CHANGES, _MOST_TENSORS = 8, 4


def print_comparison(comparison: Comparison, form: Format, label: str = "") -> None:
    if form == Format.json:
        output.result_json(as_json(comparison))
    else:
        output.report(
            title_of(comparison, label), sections_of(comparison), form, "green" if comparison.passed else "red"
        )


def title_of(comparison: Comparison, label: str = "") -> str:
    word = "FAULTY" if comparison.verdict != "diverged" and not comparison.passed else comparison.verdict.upper()
    return f"{word}  {label}{place_of(comparison.run)} against {place_of(comparison.reference)}"


def sections_of(comparison: Comparison) -> list[Section]:
    return [*describe(comparison), ("Next", _next_commands(comparison))]


def print_no_verdict(reason: str, form: str | None) -> None:
    """A program or a CI summary that reads stdout must learn of it too."""
    if form == Format.json:
        nothing: dict[str, Any] = {"compared": {"steps": 0, "records": 0}, "first": None, "findings": []}
        output.result_json({"verdict": "incomparable", "passed": False, "reason": reason, **nothing})
    elif form == Format.markdown:
        output.result(as_markdown("NO VERDICT", [("Reason", reason.splitlines())]))


def place_of(record: Record) -> str:
    path = record.path.parent if record.path.name == store.FILE_NAME else record.path
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def as_json(comparison: Comparison) -> dict[str, Any]:
    differences = comparison.differences
    first = differences[0] if len(differences) else None
    return {
        "verdict": comparison.verdict,
        "passed": comparison.passed,
        "reason": f"the first difference is at {_first(comparison)}" if first else _compared(comparison),
        "run": place_of(comparison.run),
        "reference": place_of(comparison.reference),
        "compared": {"steps": comparison.steps, "records": comparison.tally.paired},
        "not_compared": comparison.left_out,
        "ignored": comparison.tally.ignored,
        "steps_only_in": dict(zip(("run", "reference"), comparison.one_sided_steps, strict=True)),
        "approximations": comparison.approximations,
        "notes": comparison.notes,
        "differing": {
            "records": comparison.tally.differing,
            "within_tolerance": comparison.tally.tolerated,
            "only_in_run": comparison.tally.only_in_run,
            "only_in_reference": comparison.tally.only_in_reference,
        },
        "first": first and {key: first.row[key] for key in ("step", "kind", "name", "rank")},
        "first_loss": comparison.first_loss,
        "first_token": comparison.first_token,
        "tensors": [
            {"name": name, **(dataclasses.asdict(elements) if elements else {}), "finding": how and how[0]}
            for name, elements, how in comparison.tensors
        ],
        "findings": [dataclasses.asdict(finding) for finding in comparison.findings],
        "settings": [change._asdict() for change in comparison.settings],
        "environment": [change._asdict() for change in comparison.environment],
    }


def describe(comparison: Comparison) -> list[Section]:
    sections: list[Section] = []
    if len(comparison.differences):
        sections += [
            ("First", [_first(comparison), *_size(comparison.differences[0])]),
            ("Tensors", _tensors(comparison)),
            ("Before", [_before(comparison)] if comparison.steps else []),
            ("Loss", _loss(comparison)),
        ]
    is_one_file = comparison.run.path.resolve() == comparison.reference.path.resolve()
    return [
        *sections,
        ("Cause" if sections else "Finding", finding_lines(comparison.findings)),
        ("Compared", [_compared(comparison)]),
        ("Not bitwise", comparison.approximations),
        ("Note", [*comparison.notes, *["both sides are the same file"] * is_one_file]),
        ("Left out", _left_out(comparison)),
        ("Injected", [fault] if (fault := comparison.run.metadata.injected) else []),
        ("Settings", _changes(comparison.settings)),
        ("Environment", _changes(comparison.environment)),
    ]


def _left_out(comparison: Comparison) -> list[str]:
    rows, lines = comparison.left_out, []
    if any(rows.values()):
        ignored = f", {comparison.tally.ignored:,} of them by --ignore" if comparison.tally.ignored else ""
        lines.append(f"{rows['run']:,} records of the run and {rows['reference']:,} of the reference{ignored}")
    for side, steps in zip(("run", "reference"), comparison.one_sided_steps, strict=True):
        lines += [f"{count(steps, 'step')} that only the {side} recorded"] if steps else []
    return lines


def _tensors(comparison: Comparison) -> list[str]:
    return [f"{name}: {elements_line(found)}" for name, found, _ in comparison.tensors[:_MOST_TENSORS] if found]


def elements_line(found: Elements) -> str:
    first = f"{found.reference} -> {found.run}"
    if isinstance(found.run, float):
        first = _values({"reference": found.reference, "run": found.run, "ulps": None})
    ulps = "" if found.max_ulps is None else f"{found.max_ulps:,} ULP, "
    beyond = "" if found.beyond_tolerance is None else f" ({found.beyond_tolerance:,} beyond the tolerance)"
    return (
        f"{found.differing:,} of {count(found.total, 'element')} differ{beyond}, first at index {found.first_index}: "
        f"{first}; at most {ulps}{found.max_absolute:.3g} absolute, {found.max_relative:.3g} relative"
    )


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    return [f"{found.code}{' (allowed)' if found.allowed else ''}: {found.message}" for found in findings]


def _compared(comparison: Comparison) -> str:
    differences = comparison.differences
    steps = f"{count(comparison.steps, 'step')}, " if comparison.steps else ""
    parts = [f"{steps}{count(comparison.tally.paired, 'record')}"]
    one_sided = {"the run": comparison.tally.only_in_run, "the reference": comparison.tally.only_in_reference}
    changed = comparison.tally.differing - sum(one_sided.values())
    parts.append(
        f"{changed:,} differ"
        if len(differences)
        else "all match"
        if comparison.approximations
        else "all bit for bit the same"
    )
    parts += [f"{comparison.tally.tolerated:,} only within the tolerance"] if comparison.tally.tolerated else []
    parts += [f"{number:,} more are only in {side}" for side, number in one_sided.items() if number]
    return "; ".join(parts)


def _first(comparison: Comparison) -> str:
    row = comparison.differences[0].row
    others = len(comparison.differences.indices(row["kind"], row["step"])) - 1
    rank = "" if row["rank"] is None else f", rank {row['rank']}"
    step = f"step {row['step']}, " if comparison.steps else ""
    return f"{step}{row['kind']}, {row['name']}{rank}{f' (and {others:,} more)' if others > 0 else ''}"


def _size(difference: Difference) -> list[str]:
    run, reference = difference
    if not run or not reference:
        return [f"only in the {'run' if run else 'reference'}"]
    if run["name"] != reference["name"]:
        return [f"named {reference['name']} in the reference"]
    if (run["dtype"], run["shape"]) != (reference["dtype"], reference["shape"]):
        return [
            f"{reference['dtype']} {reference['shape']} -> {run['dtype']} {run['shape']}, which no tolerance admits"
        ]
    if scalar := distance.of_scalar(difference):
        return [_values(scalar)]
    if run["norm"] is None or reference["norm"] is None:
        return []
    moved = (
        f"{label} {reference[key]:.7g} -> {run[key]:.7g}" for label, key in (("norm", "norm"), ("largest", "max_abs"))
    )
    return [", ".join(moved)]


def _values(pair: dict[str, Any]) -> str:
    apart = "" if pair["ulps"] is None else f" ({pair['ulps']:,} ULP)"
    choices = (9,) if pair["ulps"] is None else (6, 9)
    digits = next(
        (digits for digits in choices if f"{pair['reference']:.{digits}g}" != f"{pair['run']:.{digits}g}"), 17
    )
    return f"{pair['reference']:.{digits}g} -> {pair['run']:.{digits}g}{apart}"


def _before(comparison: Comparison) -> str:
    step, first = comparison.differences[0].row["step"], comparison.first_step
    records = comparison.tally.before
    if not records:
        return "nothing: the first records compared differ"
    span = (
        "the initial state is"
        if step <= first
        else f"step {first} is"
        if step == first + 1
        else f"steps {first} to {step - 1} are"
    )
    return f"{span} {'matching' if comparison.approximations else 'identical'} ({count(records, 'record')})"


def _loss(comparison: Comparison) -> list[str]:
    lines = []
    if loss := comparison.first_loss:
        lines.append(f"step {loss['step']}: {_values(loss)}")
    if token := comparison.first_token:
        rank = "" if token["rank"] is None else f"rank {token['rank']}, "
        index = ", ".join(map(str, token["index"]))
        lines.append(f"first at step {token['step']}, {rank}{token['name']}, token {index}: {_values(token)}")
    return lines


def _changes(changes: Sequence[Change]) -> list[str]:
    lines = [f"{key}: {_setting(reference)} -> {_setting(run)}" for key, reference, run in changes]
    return (
        lines
        if len(lines) <= _MOST_CHANGES
        else [*lines[:_MOST_CHANGES], f"and {len(lines) - _MOST_CHANGES} more (--format json)"]
    )


def _setting(value: Any) -> str:
    is_hash = isinstance(value, str) and len(value) in (32, 40) and not value.strip("0123456789abcdef")
    return (
        value[:10] if is_hash else value if isinstance(value, str) else "unset" if value is None else json.dumps(value)
    )


def _next_commands(comparison: Comparison) -> list[str]:
    if comparison.passed:
        return []
    run, differences = shlex.quote(place_of(comparison.run)), comparison.differences
    step = differences[0].row["step"] if len(differences) else comparison.findings[0].step
    form = comparison.run.metadata.form
    grouping = f" --micro-batches {comparison.micro_batches}" if form == "log" and comparison.micro_batches > 1 else ""
    commands = [f"accuracy-kit show {run}{'' if form == 'checkpoint' else f' --step {step}'}{grouping}"]
    if (
        len(differences)
        and comparison.reference.metadata.source == "baseline"
        and "seed" in comparison.run.metadata.profile
    ):
        commands.insert(0, f"accuracy-kit explain {run}")
    run += "" if form == "run" else f" --name {shlex.quote(comparison.run.metadata.name)}"
    is_sound = not comparison.run.metadata.injected and comparison.is_run_sound
    if comparison.reference.metadata.source == "baseline" and is_sound and comparison.run.metadata.name:
        commands.append(f'accuracy-kit bless {run} --reason "..."    if this is intended')
    return commands
