"""Record a training under `torch.distributed.pipelining` as one model, whichever rank holds which stage."""

import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import launcher, modules
from accuracy_kit.capture.adapters.base import Events, Training, UnknownInsides, reading_insides, within
from accuracy_kit.capture.adapters.fsdp1.adapter import is_flattened
from accuracy_kit.capture.adapters.pipeline.exact_clipping import ExactClipping
from accuracy_kit.capture.adapters.plain_torch import PlainTorch
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.tensors import likeness, local_floats, tensors_in
from accuracy_kit.records.stage_names import in_stage

_STAGES = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_INFERENCES = ("_prepare_forward_infra", "_prepare_backward_infra")
_NUMBERED = re.compile(r"model\d+\.")
_NAMES_IN_A_STAGE = 1 << 24
_RESEMBLANCE = 0.5
_LATE_STAGES = (
    "the model also trains in pipeline stages that were made after the recording began, so their inference of shapes "
    "is taken for a part of the step. Make all stages before the first step"
)


class Pipeline(PlainTorch):
    """A stage may itself be under DDP, FSDP2 or tensor parallelism."""

    name = "pipeline"
    framework = "torch.distributed.pipelining"
    has_own_rates = updates_together = True

    def __init__(self, training: Training, stages: Sequence[Any]) -> None:
        self._stages = sorted(stages, key=lambda stage: stage.stage_index)
        self._schedules = [getattr(sys.modules[_SCHEDULES], f"PipelineSchedule{kind}") for kind in ("Single", "Multi")]
        for stage in stages:
            for method in (*_INFERENCES, "forward_one_chunk", "backward_maybe_with_nosync"):
                getattr(stage, method)  # a release that lacks one must fail here, where there is still a fallback
            if any(map(is_flattened, stage.submod.parameters())):
                raise UnknownInsides("its stages are under FSDP1")
        self._whole = _whole_model_of(self._stages, training.models)
        self._idle = {id(item) for item in modules.parameters_of(self._whole).values()}
        self._stage_of: dict[int, int] = {}
        """By the identity of a module."""
        models = self._models_for(training.models or {})
        held = {(name, id(item)) for name, item in modules.held_by(models, "_parameters")}
        self._clashing = {name for name, count in Counter(name for name, _ in held).items() if count > 1}
        self._inference = ExitStack()
        self._exact: ExactClipping | None = None
        super().__init__(training, models)
        if training.models is None:
            self._adopt_copies()
            self._walk()
        self.ties += [tie for tie in modules.ties_of(self._whole) if tie not in self.ties]
        self.copies = {copy: first for first, *others in self.ties for copy in others}

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        return cls.claim_stages(training)

    @classmethod
    def claim_stages(cls, training: Training) -> Self | None:
        if _STAGES not in sys.modules or not training.has_only_torch_optimizers:
            return None
        known = set(map(id, training.parameters()))
        with reading_insides():
            live = modules.live_instances(sys.modules[_STAGES]._PipelineStageBase)
            stages = [stage for stage in live if not known.isdisjoint(map(id, stage.submod.parameters()))]
            if not stages:
                return None
            # A frozen stage, or one without weights, shows only by its schedule.
            for schedule in modules.live_instances(sys.modules[_SCHEDULES].PipelineScheduleMulti):
                if any(stage in stages for stage in schedule._stages):
                    stages += [stage for stage in schedule._stages if stage not in stages]
            return cls(training, stages)

    # Which piece of which logical tensor is this?

    def _models_for(self, given: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """The rest of the whole model lies unused on this rank, and is no replica of what another rank trains."""
        models: dict[str, nn.Module] = {}
        for stage in self._stages:
            for prefix, part in _parts_of(stage, self._whole, given):
                models[modules.key_for(prefix, len(models))] = part
            for _, module in modules.modules_of({"": stage.submod}):
                self._stage_of.setdefault(id(module), stage.stage_index)
        for prefix, model in given.items():
            if not any(id(part) in self._stage_of for _, part in modules.modules_of({"": model})):
                models[prefix] = model
        return models

    def _name_of(self, prefix: str, module: nn.Module, key: str) -> str:
        name = prefix + key
        if id(module) in self._stage_of:
            name = in_stage(name, self._stage_of[id(module)]) if name in self._clashing else name
            self._stage_by_name.setdefault(name, self._stage_of[id(module)])
        return name

    def _walk(self) -> None:
        self._stage_by_name: dict[str, int] = {}
        super()._walk()

    def refresh(self, optimizers: Sequence[Optimizer], called: nn.Module | None = None) -> None:
        """A part of the whole model that is in no stage counts once it has a gradient, as from the loss function."""
        for prefix, module in modules.modules_of(self._whole) if self._walked else ():
            own = [item for item in module._parameters.values() if item is not None and id(item) not in self._names]
            if any(item.grad is not None for item in own):
                self.models[modules.key_for(prefix, len(self.models))] = module
        super().refresh(optimizers, called)

    def _is_unknown(self, parameter: torch.Tensor) -> bool:
        return super()._is_unknown(parameter) and id(parameter) not in self._idle

    def _copies_among_the_live(self) -> list[nn.Module]:
        """Another stage may have the form of this one, but only a moving average or a teacher has its values."""
        copies = super()._copies_among_the_live()
        return [copy for copy in copies if any(_resembles(copy, model) for model in self.models.values())]

    def stages(self) -> Mapping[str, int]:
        """A name from a model that reaches beyond this rank means one weight, so stages that share it hold replicas."""
        whole = modules.parameters_of(self._whole)
        is_beyond = any(id(item) not in self._names for item in whole.values())
        return {name: stage for name, stage in self._stage_by_name.items() if not (is_beyond and name in whole)}

    def positions(self) -> Mapping[str, int]:
        last = self._stages[0].num_stages
        return {
            name: self._stage_by_name.get(name, last) * _NAMES_IN_A_STAGE + place
            for place, name in enumerate(self.names())
        }

    def holds(self, module: nn.Module) -> bool:
        return id(modules.unwrapped(module)) in self._stage_of or super().holds(module)

    def data_among(self, module: nn.Module, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A later stage gets the outputs of the one before by position, and the script's data by keyword."""
        if self._stage_of.get(id(modules.unwrapped(module))):
            return {key: value for key, value in inputs.items() if key != "args"}
        return inputs

    # When do things happen?

    def watch(self, events: Events) -> None:
        for stage in self._stages:
            for method in _INFERENCES:
                events.wrap(stage, method, partial(within, events.muted))
            events.wrap(stage, "forward_one_chunk", self._forward)
            events.wrap(stage, "backward_maybe_with_nosync", partial(_backward, events, stage))
        for schedule in self._schedules:
            events.wrap(schedule, "step", partial(self._step, events))
        if launcher.wants_exact_norm():
            self._exact = ExactClipping(events, self._stages)
        # With no Recorder, it is the inference of shapes that starts the recording.
        if any(frame.f_code.co_name in _INFERENCES for frame, _ in traceback.walk_stack(sys._getframe())):
            self._inference.enter_context(events.muted())

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._inference.close()
        return original(*args, **kwargs)

    def _step(self, events: Events, original: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
        own = vars(schedule).get("_stages") or [schedule._stage]
        if not any(self.holds(stage.submod) for stage in own):
            return original(schedule, *args, **kwargs)
        if not schedule._has_backward:
            output = within(events.muted, original, schedule, *args, **kwargs)
            results = {"output": output, "losses": kwargs.get("losses")}
            events.tensors("evaluation", tensors_in("", results), per_rank=True)
            return output
        if any(stage not in self._stages for stage in own):
            self.unseen["framework"] = _LATE_STAGES
        if self._exact:
            self._exact.begin_step()
        # If the run is to stop, all ranks stop here, and none waits for a stage that has left.
        events.inputs({})
        return original(schedule, *args, **kwargs)


def _whole_model_of(stages: Sequence[Any], given: Mapping[str, nn.Module] | None) -> dict[str, nn.Module]:
    """The model that the stages were taken from, by its prefix. A stage that is a pruned model needs none."""
    own = [modules.unwrapped(stage.submod) for stage in stages]
    held = {id(item): item for module in own for item in modules.parameters_of({"": module}).values()}
    candidates = given.items() if given else [("", module) for module in modules.owners_of(held.values())[:1]]
    for prefix, candidate in candidates:
        model = modules.unwrapped(candidate)
        # A list of the stages, or the tracer's container for them, only numbers them.
        is_container = type(model) in (nn.ModuleList, nn.ModuleDict) and all(part in own for part in model.children())
        is_traced = isinstance(model, torch.fx.GraphModule) or hasattr(model, "split_gm")
        has_all = held.keys() <= set(map(id, modules.parameters_of({"": model}).values()))
        if has_all and not (model in own or is_container or is_traced):
            return {prefix: model}
    return {}


def _parts_of(
    stage: Any, whole: Mapping[str, nn.Module], given: Mapping[str, nn.Module]
) -> list[tuple[str, nn.Module]]:
    """The modules that make up a stage, each with its prefix."""
    module = modules.unwrapped(stage.submod)
    prefixes = {id(part): prefix for prefix, part in modules.modules_of(whole)}
    if found := _known_parts(module, prefixes):
        return found
    chosen = (prefix for prefix, model in given.items() if modules.unwrapped(model) is module)
    return [(next((prefix for prefix in chosen if not _NUMBERED.fullmatch(prefix)), ""), module)]


def _known_parts(module: nn.Module, prefixes: Mapping[int, str]) -> list[tuple[str, nn.Module]] | None:
    """None if a weight or a buffer would be left without a name."""
    module = modules.unwrapped(module)
    if id(module) in prefixes:
        return [(prefixes[id(module)], module)]
    if any(item is not None for item in (*module._parameters.values(), *module._buffers.values())):
        return None
    found = []
    for child in module.children():
        if (parts := _known_parts(child, prefixes)) is None:
            return None
        found += parts
    return found


def _backward(
    events: Events, stage: Any, original: Any, backward_type: str, bwd_kwargs: Any, *args: Any, **kwargs: Any
) -> Any:
    """The zero-bubble schedules take the inputs' and the weights' gradients apart, by `autograd.grad`."""
    if backward_type == "full":
        return original(backward_type, bwd_kwargs, *args, **kwargs)
    has_loss = stage.is_last and backward_type == "input"
    with events.own_backward([loss for _, loss in tensors_in("", bwd_kwargs["stage_output"]) if has_loss]):
        return original(backward_type, bwd_kwargs, *args, **kwargs)


def _resembles(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = (max(module.parameters(), key=torch.Tensor.numel, default=None) for module in (one, other))
    if ours is None or theirs is None or ours.shape != theirs.shape or not Memory().holds(ours):
        return False
    return likeness(local_floats(ours), local_floats(theirs)) > _RESEMBLANCE
