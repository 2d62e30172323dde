"""Say what a comparison found: where, how much, the likely cause and the next command."""

import dataclasses
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from accuracy_kit.compare import distance, effects, naming
from accuracy_kit.compare.coverage import Ground
from accuracy_kit.compare.result import Change, Comparison, Finding, Sections
from accuracy_kit.compare.unseen import Unseen
from accuracy_kit.records import store, token_steps
from accuracy_kit.records.kinds import OUTCOMES
from accuracy_kit.records.schema import Record
from accuracy_kit.reports import distances, rollouts
from accuracy_kit.reports.layout import Section, count

_MOST_CHANGES, _MOST_ASIDE, _LONGEST_VALUE = 8, 3, 200


def title_of(comparison: Comparison, label: str = "") -> str:
    return f"{verdict_word(comparison)}  {label}{place_of(comparison.run)} against {place_of(comparison.reference)}"


def verdict_word(comparison: Comparison) -> str:
    return "FAULTY" if comparison.verdict != "diverged" and not comparison.passed else comparison.verdict.upper()


def sections_of(comparison: Comparison, offers_blessing: bool = True) -> list[Section]:
    return list(described(comparison, _next_commands(comparison, offers_blessing)).items())


def describe(comparison: Comparison) -> list[Section]:
    return [section for section in described(comparison).items() if section[0] != "Next"]


def place_of(record: Record) -> str:
    path = record.path.parent if record.path.name == store.FILE_NAME else record.path
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def as_json(comparison: Comparison) -> dict[str, Any]:
    differences = comparison.differences
    first, loss = differences[0] if len(differences) else None, comparison.step_loss
    document = {
        "verdict": comparison.verdict,
        "passed": comparison.passed,
        "reason": f"the first difference is at {_first(comparison)}" if first else compared_line(comparison),
        "run": place_of(comparison.run),
        "reference": place_of(comparison.reference),
        "compared": {"steps": comparison.steps, "records": comparison.tally.paired},
        "not_compared": comparison.left_out,
        "coverage": comparison.coverage.as_json(),
        "ignored": comparison.tally.ignored,
        "steps_only_in": dict(zip(("run", "reference"), comparison.one_sided_steps, strict=True)),
        "approximations": comparison.approximations,
        "notes": comparison.notes,
        "unseen": [gap._asdict() for gap in comparison.unseen],
        "nondeterministic": comparison.nondeterministic,
        "differing": {
            "records": comparison.tally.differing,
            "within_tolerance": comparison.tally.tolerated,
            "only_in_run": comparison.tally.only_in_run,
            "only_in_reference": comparison.tally.only_in_reference,
        },
        "first": first and {key: first.row[key] for key in ("step", "kind", "name", "rank")},
        "first_values": first and distance.small_values(first),
        "set_aside": _set_aside(comparison),
        "noise": None,
        "first_loss": comparison.first_loss,
        "step_loss": loss and {"step": loss[0], "reference": loss[1].value, "run": loss[2].value},
        "first_token": distance.of_first_token(comparison.differences),
        "unnamed_token": comparison.unnamed_token,
        "tensors": [],
        "findings": [dataclasses.asdict(finding) for finding in comparison.findings],
        "rollouts": rollouts.as_json(comparison.run.metadata),
        "settings": [change._asdict() for change in comparison.settings],
        "values": [],
        "environment": [change._asdict() for change in comparison.environment],
    }
    return document | {key: value for detail in comparison.details for key, value in detail.as_json(comparison).items()}


def no_verdict_as_json(reason: str, results: Mapping[str, object]) -> dict[str, Any]:
    nothing: dict[str, Any] = {"compared": {"steps": 0, "records": 0}, "first": None, "findings": [], "unseen": []}
    return {"verdict": "incomparable", "passed": False, "reason": reason, **nothing, **results}


def described(comparison: Comparison, commands: Sequence[str] = ()) -> Sections:
    sections: Sections = {}
    if len(comparison.differences) and comparison.looser_verdict:  # its judge says how far
        sections = {"First": [_first(comparison)]}
    elif len(comparison.differences):
        sections = {
            "First": [_first(comparison), *distances.of_first(comparison.differences)],
            "Before": [_before(comparison)] if comparison.steps else [],
            "Set aside": _aside_lines(comparison),
            "Loss": _loss(comparison),
        }
    sections |= {
        "Cause" if sections else "Finding": finding_lines(comparison.findings),
        "Unstable": unstable_lines(comparison.nondeterministic if len(comparison.differences) else []),
        "Compared": [compared_line(comparison)],
        "Rollouts": rollouts.lines(comparison.run.metadata),
        "Not bitwise": comparison.approximations,
        "Unseen": unseen_lines(comparison.unseen),
        "Note": comparison.notes,
        "Left out": _left_out(comparison),
        "Injected": [fault] if (fault := comparison.run.metadata.injected) else [],
        "Settings": change_lines(comparison.settings),
        "Environment": change_lines(comparison.environment),
        "Next": commands,
    }
    for detail in comparison.details:
        sections = detail.amend(sections, comparison)
    return sections


def _left_out(comparison: Comparison) -> list[str]:
    rows, lines = comparison.left_out, []
    if any(rows.values()):
        ignored = f", {comparison.tally.ignored:,} of them by --ignore" if comparison.tally.ignored else ""
        lines.append(f"{rows['run']:,} records of the run and {rows['reference']:,} of the reference{ignored}")
        lines += [
            f"{ours + theirs:,} of them: {what}"
            for (ground, what), (ours, theirs) in comparison.coverage.omitted.items()
            if ground != Ground.asked
        ]
        doubted = sum(map(sum, comparison.coverage.unjudged.values()))
        lines += [f"{doubted:,} of them could not be judged"] * bool(doubted)
    for side, steps in zip(("run", "reference"), comparison.one_sided_steps, strict=True):
        lines += [f"{count(steps, 'step')} that only the {side} recorded"] if steps else []
    return lines


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    return [f"{found.code}{' (allowed)' if found.allowed else ''}: {found.message}" for found in findings]


def unstable_lines(operators: Sequence[str]) -> list[str]:
    return [f"these can give other bits in every run: {'; '.join(operators)}"] if operators else []


def unseen_lines(unseen: Sequence[Unseen]) -> list[str]:
    return [f"{kind}: {reason}" for kind, reason in unseen]


def compared_line(comparison: Comparison, how: str | None = None) -> str:
    steps = f"{count(comparison.steps, 'step')}, " if comparison.steps else ""
    parts = [f"{steps}{count(comparison.tally.paired, 'record')}"]
    one_sided = {"the run": comparison.tally.only_in_run, "the reference": comparison.tally.only_in_reference}
    changed = comparison.tally.differing - sum(one_sided.values())
    agreement = "all match" if comparison.approximations else "all bit for bit the same"
    if how:
        parts.append(how)
    else:
        parts.append(f"{changed:,} differ" if comparison.tally.differing else agreement)
        parts += [f"{comparison.tally.tolerated:,} only within the tolerance"] if comparison.tally.tolerated else []
    parts += [f"{number:,} more are only in {side}" for side, number in one_sided.items() if number]
    return "; ".join(parts)


def _first(comparison: Comparison) -> str:
    row = comparison.differences[0].row
    others = len(comparison.differences.effective(row["kind"], row["step"])) - 1
    rank = "" if row["rank"] is None else f", rank {row['rank']}"
    step = f"step {row['step']}, " if comparison.steps else ""
    what = ", ".join(dict.fromkeys([row["kind"], row["name"]]))
    return f"{step}{what}{rank}{f' (and {others:,} more)' if others > 0 else ''}"


def _before(comparison: Comparison) -> str:
    differences, first, records = comparison.differences, comparison.first_step, comparison.tally.before
    step, kind = (differences[0].row[key] for key in ("step", "kind"))
    last = step - 1
    if kind in OUTCOMES and comparison.are_runs:
        of_the_step = (pc.field("step") == step) & ~pc.field("kind").isin(OUTCOMES)
        trained = len(differences.run.select(["step", "kind"]).filter(of_the_step))
        last, records = (step, records + trained) if trained else (last, records)
    if not records and not (len(differences.aside) and step >= first):
        return "nothing: the first records compared differ"
    steps = f"step {first} is" if last == first else f"steps {first} to {last} are"
    span = "the initial state is" if last < first else steps
    extent = "but for what is set aside" if len(differences.aside) else f"({count(records, 'record')})"
    return f"{span} {'matching' if comparison.approximations else 'identical'} {extent}"


def _set_aside(comparison: Comparison) -> list[dict[str, Any]]:
    """The first of each kind and way to differ, with how many names differ so."""
    differences, aside = comparison.differences, comparison.differences.aside
    rows = differences.columns(["kind", "name"], aside).to_pylist() if len(aside) else []
    groups: dict[tuple[str, bool, bool], dict[str, int]] = defaultdict(dict)
    for index, row in zip(aside.tolist(), rows, strict=True):
        ours, theirs = (bool(places[index] >= 0) for places in differences.places)
        groups[row["kind"], ours, theirs].setdefault(row["name"].partition("#")[0], index)
    found = []
    for names in groups.values():
        run, reference = first = differences[min(names.values())]
        how = f"only in the {'run' if run else 'reference'}"
        how = f"{reference['dtype']} -> {run['dtype']}" if run and reference else how
        found.append({key: first.row[key] for key in ("step", "kind", "name")} | {"how": how, "names": len(names)})
    return found


def _aside_lines(comparison: Comparison) -> list[str]:
    groups, lines = _set_aside(comparison), []
    for group in groups[:_MOST_ASIDE]:
        more = f" (and {group['names'] - 1:,} more)" if group["names"] > 1 else ""
        lines.append(f"step {group['step']}, {group['kind']}, {group['name']}{more}: {group['how']}")
    others = dict.fromkeys(group["kind"] for group in groups[_MOST_ASIDE:])
    return lines + [f"and more of {', '.join(others)} (--format json)"] * bool(others)


def _loss(comparison: Comparison) -> list[str]:
    lines, whole = [], comparison.step_loss
    if whole and any(side.passes * side.ranks > 1 for side in whole[1:]):
        lines.append(f"step {whole[0]}: {distances.of_step_losses(*whole[1:])}")
    elif loss := comparison.first_loss:
        lines.append(f"step {loss['step']}: {distances.of_values(loss)}")
    if token := distance.of_first_token(comparison.differences):
        index = ", ".join(map(str, token["index"]))
        lines.append(f"first at {_row_of(token)}, token {index}: {distances.of_values(token)}")
    if token := comparison.unnamed_token:
        sides = " and ".join(f"the {side}" for side in token["hashed_in"])
        code = " (the reference from the code that first made it)" if "reference" in token["hashed_in"] else ""
        lines.append(f"first at {_row_of(token)}; the token cannot be named, as that step is only hashed in {sides}")
        lines.append(f"to name it, make {sides} again with --set '{token_steps.KEY}=[{token['step']}]'{code}")
        lines += ["no tolerance admits a hash that differs"] if comparison.approximations else []
    return lines


def _row_of(token: dict[str, Any]) -> str:
    rank = "" if token["rank"] is None else f"rank {token['rank']}, "
    return f"step {token['step']}, {rank}{token['name']}"


def change_lines(changes: Sequence[Change], most: int = _MOST_CHANGES) -> list[str]:
    lines = [f"{key}: {from_to(reference, run)}" for key, reference, run in itemised(changes)]
    if len(lines) > most:
        lines[most:] = [f"and {len(lines) - most} more (--format json)"]
    return lines


def from_to(reference: Any, run: Any) -> str:
    """Of a long text, such as a chat template, only the stretch where the two part is shown."""
    texts = [_setting(reference), _setting(run)]
    if texts[0] == texts[1] and reference != run:  # such as a number and its digits
        texts = [json.dumps(reference), json.dumps(run)]
    if max(map(len, texts)) > _LONGEST_VALUE:
        shared = next((index for index, pair in enumerate(zip_longest(*texts)) if pair[0] != pair[1]), 0)
        start = max(shared - 20, 0)
        end = start + _LONGEST_VALUE
        texts = [f"{'...' * bool(start)}{text[start:end]}{'...' * (len(text) > end)}" for text in texts]
    return " -> ".join(texts)


def itemised(changes: Sequence[Change]) -> Iterator[Change]:
    """A command may have a hundred arguments, so only those that differ are shown, each with its option."""
    for change in changes:
        key, before, after = change
        if key in ("command", "resume.save", "resume.load") and isinstance(before, list) and isinstance(after, list):
            theirs, ours = _arguments(before), _arguments(after)
            differing = [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
            yield from (Change(f"{key} {name}".strip(), theirs.get(name), ours.get(name)) for name in differing)
            if not differing:
                yield Change(key, "its arguments", "the same in another order or spelling")
        else:
            yield change


def _arguments(command: Sequence[str]) -> dict[str, str]:
    """By option. What precedes the first is under the empty name."""
    values: dict[str, list[str]] = defaultdict(list)
    option = ""
    for word in map(str, command):
        if found := re.fullmatch(r"(--[\w.-]+)(?:=(.*))?", word, re.DOTALL):
            option = found[1]
            values[option] += [] if found[2] is None else [found[2]]
        elif found := re.fullmatch(r"([A-Za-z_+][\w.+]*)=(.*)", word, re.DOTALL):
            values[found[1]].append(found[2])
        else:
            values[option].append(word)
    return {name: " ".join(words) or "set" for name, words in values.items()}


def _setting(value: Any) -> str:
    if not isinstance(value, str):
        return "unset" if value is None else json.dumps(value)
    is_hash = len(value) in (32, 40) and not value.strip("0123456789abcdef")
    return value[:10] if is_hash else value


def compare_command(comparison: Comparison) -> str:
    return shlex.join(["accuracy-kit", "compare", place_of(comparison.run), place_of(comparison.reference)])


def commands_for_names(comparison: Comparison) -> list[str]:
    """What pairs the two sides, if their weights have other names."""
    renaming = effects.renaming(comparison.differences) if comparison.are_runs else None
    if not renaming:
        return []
    rule = naming.rule_for(*renaming.pairs[0]) if renaming.pairs else None
    ours, theirs = ({re.sub((rule or "")[:-1], "", name) for name in names} for names in renaming[:2])
    return [
        *([f"{compare_command(comparison)} --rename {shlex.quote(rule)}"] if rule and ours == theirs else []),
        "accuracy-kit tap --out taps/run -- COMMAND    and the reference's command into taps/reference",
        "accuracy-kit parity taps/run taps/reference",
    ]


def _next_commands(comparison: Comparison, offers_blessing: bool) -> list[str]:
    if comparison.passed:
        return []
    run, differences = shlex.quote(place_of(comparison.run)), comparison.differences
    step = differences[0].row["step"] if len(differences) else comparison.findings[0].step
    at = f" --step {step}" * comparison.run.has_steps
    commands = [f"accuracy-kit show {run}{at}{comparison.flags}"]
    has_baseline = comparison.reference.metadata.source == "baseline"
    if len(differences) and not comparison.looser_verdict and comparison.run.metadata.was_launched:
        if has_baseline:
            commands.insert(0, f"accuracy-kit explain {run}")
        elif comparison.reference.metadata.was_launched:
            commands.append(f"accuracy-kit explain {run} {shlex.quote(place_of(comparison.reference))}")
    commands += commands_for_names(comparison)
    run += f" --name {shlex.quote(comparison.run.metadata.name)}" if comparison.run.is_named_by_user else ""
    is_sound = not comparison.run.metadata.injected and comparison.is_run_sound
    if offers_blessing and has_baseline and is_sound and comparison.run.metadata.name:
        commands.append(f'accuracy-kit bless {run}{comparison.flags} --reason "..."    if this is intended')
    return commands
