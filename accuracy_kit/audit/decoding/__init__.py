"""Does decoding with the KV cache give what the full forward pass gives?"""

from collections.abc import Mapping

import torch
from torch import nn

from accuracy_kit.audit.decoding.examination import NAME, InapplicableError, examine
from accuracy_kit.audit.decoding.interface import parameters_of
from accuracy_kit.audit.decoding.subjects import Subject, subjects_in
from accuracy_kit.audit.results import Outcome, judged
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tracer import Tracer
from accuracy_kit.capture import modules
from accuracy_kit.capture.again import Randomness
from accuracy_kit.errors import UnableError


def outcome(tracer: Tracer, models: Mapping[str, nn.Module]) -> Outcome:
    innermost = dict.fromkeys(entry.call for entry in tracer.tape.entries if entry.call)
    calls = dict.fromkeys([*tracer.outermost, *(call for own in innermost for call in own.lineage())])
    trained = set(tracer.outermost)
    subjects = subjects_in([call for call in calls if call.lineage()[0] in trained], models)
    everyone = ranks.gathered((tracer.tape.has_stages, [subject.name for subject in subjects]))
    if any(has_stages for has_stages, _ in everyone):
        return Outcome(
            NAME, "inapplicable", "the ranks send tensors to each other, and a pipeline's stage cannot decode"
        )
    if any(names != everyone[0][1] for _, names in everyone):
        raise UnableError("the ranks called different models, so they cannot decode in step")
    outcomes: list[Outcome] = []
    reasons: list[str] = []
    covered: set[nn.Module] = set()
    with torch.compiler.set_stance("force_eager"), Randomness().again():
        for subject in (subject for subject in subjects if subject.module not in covered):
            try:
                outcomes.append(examine(subject, _names_in(subject, models)))
                covered.update(subject.module.modules())
            except InapplicableError as error:
                reasons.append(str(error))
    if not outcomes:
        return Outcome(NAME, "inapplicable", reasons[0] if reasons else _why_none(models))
    return judged(
        NAME,
        ". ".join(own.reason for own in outcomes),
        max(own.sensitivity or 0 for own in outcomes),
        [fault for own in outcomes for fault in own.faults],
        [note for own in outcomes for note in own.notes],
    )


def _names_in(subject: Subject, models: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    known = {module: prefix[:-1] for prefix, module in modules.modules_of(models)}
    parts = modules.modules_of({f"{subject.name}.": subject.module})
    return {module: known.get(module) or prefix[:-1] for prefix, module in parts}


def _why_none(models: Mapping[str, nn.Module]) -> str:
    for prefix, module in modules.modules_of(models):
        for name in parameters_of(module.forward):
            if any(word in name for word in ("cache", "past", "kv", "mems")):
                return (
                    f"{prefix[:-1] or type(module).__name__} has the argument `{name}`, but no `forward` takes both "
                    "tokens and a cache of a known kind"
                )
    return "no model's `forward` takes a KV cache"
