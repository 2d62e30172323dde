"""Do compiled regions agree with eager, forward and backward, on their real inputs and upstream gradients?"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from accuracy_kit import patching
from accuracy_kit.audit import regions
from accuracy_kit.audit.compiled import graphs, guards, judging
from accuracy_kit.audit.compiled.calls import Call, Key, copies
from accuracy_kit.audit.regions import Region
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tracer import Observer
from accuracy_kit.capture import graphs as cuda_graphs
from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.again import autocast_now
from accuracy_kit.errors import UnableError, listed
from accuracy_kit.reports.layout import share
from accuracy_kit_kernels.dispatch import is_faking

NAME, _CODE = "compiled", "compiled-differs"
_MOST_CALLS, _MOST_BYTES = 2, 1 << 28
"""A region's second call is kept if its inputs are small."""
_LEAST_STALE = 1e-4
"""What runs eagerly after a graph may magnify its rounding."""
_NO_STEP = (
    "compiled regions are examined in a whole step of their own, and there was none. "
    "Train for three steps or more, and leave --step out or give a later one"
)


class Compiled(Observer):
    """Calls are kept during one step and repeated after the last, when a CUDA graph's outputs may be overwritten."""

    def __init__(self, models: Callable[[], Mapping[str, nn.Module]] = dict) -> None:
        regions.follow()
        self._models = models
        self._calls: list[Call] = []
        self._counts: Counter[Region] = Counter()
        self._missed: set[Region] = set()
        self._failure: Exception | None = None
        self._outermost: dict[int, tuple[ModuleCall, dict[str, torch.dtype]]] = {}

    def on_module(self, call: ModuleCall, *_: Any) -> None:
        """Of the step that runs eagerly."""
        if call.outer is None and call.arguments and guards.can_repeat(call):
            self._outermost.setdefault(id(call.module), (call, autocast_now()))

    def watching(self, is_eager: bool = False, is_first: bool = False) -> ExitStack:
        """In a step that `is_eager`, it can only tell whether anything would have run compiled.

        In one that `is_first`, regions may have run before the recording began.
        """
        self._missed = set(regions.State.made) if is_first else set()
        if not is_eager:
            return patching.replaced(regions.State, "around", self._around)
        return patching.wrapped(torch._dynamo.eval_frame, "_callback_from_stance", self._on_entry)

    def _on_entry(self, original: Callable[[Any], Any], callback: Any) -> Any:
        if callback:
            self._failure = UnableError(_NO_STEP)
        return original(callback)

    def _around(self, region: Region, inputs: tuple[Any, ...]) -> Any:
        call = None
        if not (self._failure or is_faking() or patches.is_rehearsing() or cuda_graphs.is_capturing()):
            try:
                call = self._kept(region, inputs)
            except Exception as error:
                self._failure = error
        if call is None:
            return region.compiled(*inputs)
        result = call.make(inputs)  # a checkpoint may end its recomputation by raising
        self._calls.append(call)
        return result

    def _kept(self, region: Region, inputs: tuple[Any, ...]) -> Call | None:
        tensors = {place: item for place, item in enumerate(inputs) if isinstance(item, torch.Tensor)}
        # Sizes differ between ranks, which must all repeat the same collectives.
        is_small = ranks.count() == 1 and sum(item.numel() * item.itemsize for item in tensors.values()) < _MOST_BYTES
        self._counts[region] += 1
        if self._counts[region] > (_MOST_CALLS if is_small else 1):
            return None
        if any(isinstance(item, list) for item in inputs):
            raise UnableError("compiled autograd's graphs hold the training's hooks. Audit with it switched off")
        weights = {
            id(weight): prefix + name
            for prefix, module in modules.modules_of(self._models())
            for name, weight in (*module._parameters.items(), *module._buffers.items())
        }
        needs = [place for place, item in tensors.items() if item.requires_grad]
        names = {place: weights[id(item)] for place, item in tensors.items() if id(item) in weights}
        return Call(region, copies(inputs), needs, names)

    def outcome(self) -> Outcome:
        if self._failure:
            raise self._failure
        if self._missed - self._counts.keys():
            raise UnableError(_NO_STEP)
        if not self._calls:
            return Outcome(NAME, "inapplicable", "nothing ran compiled")
        faults: dict[Region, Fault] = {}
        notes, found = [], []
        while self._calls:
            call = self._calls.pop(0)
            found.append(comparison := judging.judge(call))
            if comparison.note:
                notes.append(f"{_place(call)} {comparison.note}")
            if comparison.errors and call.region not in faults:
                faults[call.region] = _fault(call, comparison)
        stale = []
        if not faults and ranks.count() == 1 and not any(item.is_random for item in found):
            limit = math.sqrt(self._counts.total()) * max(_LEAST_STALE, *(item.output_limit for item in found))
            stale = list(filter(None, (_stale(*entry, limit) for entry in self._outermost.values())))
        count = len(self._counts)
        tried = f"{count:,} compiled region{'s' * (count > 1)} against eager, forward and backward"
        sensitivity = max(item.sensitivity for item in found) or None
        return judged(NAME, tried, sensitivity, [*faults.values(), *stale], list(dict.fromkeys(notes)))


def _stale(call: ModuleCall, autocast: dict[str, torch.dtype], limit: float) -> Fault | None:
    """Its graphs are right, so a difference lies in what Dynamo made of the Python."""
    used: list[Region] = []

    def noted(region: Region, inputs: tuple[Any, ...]) -> Any:
        used.append(region)
        return region.compiled(*inputs)

    try:
        with patching.replaced(regions.State, "around", noted):
            compiled = guards.outputs_of(call, autocast, "eager_on_recompile")
        if not used:
            return None
        eager, again = (guards.outputs_of(call, autocast, "force_eager") for _ in range(2))
    except Exception:  # the model cannot be called outside its step, and its graphs have been judged
        return None
    error = guards.error_between(compiled, eager)
    if guards.error_between(again, eager) > limit / 4 or error <= 4 * limit:  # it has a state, or is right
        return None
    message = (
        f"the output of {call.name} is {_off(error)} when it is compiled, although each graph agrees with eager. "
        "The compiler has baked in a value that has since changed, or has traced the Python wrongly"
    )
    return Fault(_CODE, message, call.name)


def _off(error: float) -> str:
    return f"about {share(error)} off eager's" if error < math.inf else "wholly unlike eager's"


def _place(call: Call) -> str:
    classes, line = graphs.description(call.region.graph)
    return f"the compiled region{f' of {listed(classes, 4)}' if classes else ''}{f' at {line}' if line else ''}"


def _fault(call: Call, comparison: judging.Comparison) -> Fault:
    def named(key: Key) -> str:
        kind, place = key
        if kind == "output":
            return f"output {place}"
        name = call.names.get(place) or graphs.input_name(call.region.graph, place)
        return f"the gradient of {name}" if kind == "gradient" else f"what it writes to {name}"

    errors = comparison.errors
    # A wrong forward spoils every gradient.
    keys = [key for key in errors if key[0] != "gradient"] or list(errors)
    keys.sort(key=errors.__getitem__, reverse=True)
    message = f"in {_place(call)}, {named(keys[0])} is {_off(errors[keys[0]])}"
    if len(keys) > 1:
        message += f". Also off: {listed(list(map(named, keys[1:])), 4)}"
    if not comparison.is_forward_wrong:
        message += ". Its forward pass agrees"
    # The module that holds the weights which are wrong, or else all the region's.
    names = [call.names[place] for kind, place in keys if kind != "output" and place in call.names]
    paths = [name.split(".")[:-1] for name in names or call.names.values()]
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]
    classes = graphs.description(call.region.graph)[0]
    return Fault(_CODE, message, ".".join(shared) or next(iter(classes), None))
