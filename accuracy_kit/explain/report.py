"""Say what `explain` found."""

import dataclasses
import shlex
from typing import Any

from accuracy_kit.explain.explain import Explanation
from accuracy_kit.explain.first_operator import Culprit, Site
from accuracy_kit.records.schema import Metadata
from accuracy_kit.reports import comparison, distances
from accuracy_kit.reports.layout import Section

_HOW = {
    "output": "its input tensors agree, and its output does not",
    "sequence": "the two sides run different operators from here on",
    "view": "the two sides take different views of a tensor here, so the next operator is given other elements",
    "operand": "the two sides give it different tensors",
    "received": "its input differs, though this rank's operators before it agree: it came from another rank",
    "input": "its input differs, and no traced operator made it so: it is from an earlier step or from outside torch",
}


def as_json(found: Explanation) -> dict[str, Any]:
    culprit = found.culprit and dataclasses.asdict(found.culprit)
    facts = {"cause": found.cause, "evidence": found.evidence, "not_reproduced": found.limits, "culprit": culprit}
    return comparison.as_json(found.comparison) | facts | {"good_commit": found.good_commit}


def sections_of(found: Explanation) -> list[Section]:
    described = comparison.described(found.comparison)
    target = _target(found.comparison.run.metadata)
    follow_up = {"nondeterminism": [f"accuracy-kit verify {target}    after the fix"]}
    if found.good_commit:
        follow_up["code"] = [f"accuracy-kit bisect --good {found.good_commit[:10]} {target}"]
    return [
        ("First", described["First"]),
        ("Set aside", described["Set aside"]),
        ("Evidence", found.evidence),
        *(_culprit(found.culprit) if found.culprit else ()),
        *((label, described[label]) for label in ("Cause", "Note", "Unstable", "Injected", "Settings", "Environment")),
        ("Limits", found.limits),
        ("Next", [*follow_up.get(found.cause, []), *comparison.commands_for_names(found.comparison)]),
    ]


def _target(metadata: Metadata) -> str:
    """How the run's training is named on a command line."""
    if profile := metadata.provenance.get("profile_file"):
        return shlex.quote(str(profile))
    if command := metadata.profile.get("command"):
        return shlex.join(["--", *command])
    return shlex.quote(metadata.name)


def _culprit(culprit: Culprit) -> list[Section]:
    site = culprit.run or culprit.reference
    assert site is not None
    when = f"{'after ' * culprit.is_after_training}step {culprit.step}, rank {culprit.rank}"
    when += ", in the backward" * site.backward
    ours = _lines(culprit.run) if culprit.run else ["none: the step had ended"]
    theirs = _lines(culprit.reference) if culprit.reference else ["no further operator"]
    module = f"the one named {site.module}" if (site.module or "").isdecimal() else site.module
    where = f"at the output of module {culprit.measured_at}, " if culprit.measured_at else ""
    return [
        ("Module", [module or "none: outside any module's forward"]),
        ("Operator", [*ours, f"{when}: {_HOW[culprit.how]}"]),
        ("Reference", [] if theirs == ours else theirs),
        ("Given", _given(*culprit.given) if culprit.given else []),
        ("Size", [where + culprit.elements.in_words()] if culprit.elements else []),
        ("Where", distances.of_where(culprit.where) if culprit.where else []),
    ]


def _given(ours: Site | None, theirs: Site | None) -> list[str]:
    return [
        f"in the {label}, the output of {' at '.join(_lines(site))}"
        for label, site in (("run", ours), ("reference", theirs))
        if site
    ]


def _lines(site: Site) -> list[str]:
    arguments = f" with {site.arguments}" if site.arguments else ""
    return [f"{site.operator}{arguments}", *([f"{site.file}:{site.line}: {site.source}"] if site.line else [])]
