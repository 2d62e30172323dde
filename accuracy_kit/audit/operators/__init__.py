"""Does each kind of operator that the step ran agree with FP64 on its real inputs, within what its dtype explains?"""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from accuracy_kit.audit.operators import choices, judging, reference, script, slopes
from accuracy_kit.audit.operators.calls import Call, kind_of, places_to_judge, with_strides
from accuracy_kit.audit.operators.judging import Miss
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.sites import Site
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.copies import is_readable
from accuracy_kit.audit.tape.entries import items_in
from accuracy_kit.audit.tracer import Done, Observer, Tracer
from accuracy_kit.capture.collectives import is_collective
from accuracy_kit.capture.patches import Inside
from accuracy_kit.errors import listed
from accuracy_kit.reports.layout import share

NAME, _CODE = "operators", "operator-wrong"
_SMALL = 1 << 20
"""A kind with fewer elements is judged twice, since its first call often has only zeros."""
_MOST_KINDS = 200
"""Of one operator, as when each expert gets another number of tokens. After that, kinds are coarse."""
_MOST_SCRIPTS = 5
_WITHOUT_VALUES = (
    *("empty", "new_empty", "resize", "_resize", "set", "record_stream", "_local_scalar_dense", "is_", "sym_"),
    *("_assert", "_pin_memory", "_linalg_check", "_use_cudnn", "_cudnn_init", "_cudnn_rnn_flatten", "_has_"),
    *("lift_fresh", "_efficientzero", "equal", "allclose", "_fused_sdp_choice"),
)
_NOT_UNIQUE = ("svd", "linalg_eig", "linalg_qr", "linalg_lu", "lstsq", "geqrf", "max_unpool")
"""More than one result is right."""


class Operators(Observer):
    """Each call is judged as it returns, so that nothing is kept."""

    def __init__(self, tracer: Tracer, folder: Path, rank: int = 0) -> None:
        self._tracer, self._folder, self._rank = tracer, folder, rank
        self._seen: Counter[Hashable] = Counter()
        self._kinds: Counter[Any] = Counter()
        self._judged: set[Hashable] = set()
        self._random: set[Hashable] = set()
        self._unjudged: set[str] = set()
        self._too_large: set[str] = set()
        self._sloped: set[Hashable] = set()
        self._faults: dict[str, Fault] = {}
        self._derivatives: dict[str, Fault] = {}
        self._notes: dict[str, str] = {}
        self._is_backward_wrong = False
        self._sensitivity = 0.0

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        if not _computes(func) or str(func) in self._faults:
            return None
        with torch._C.DisableTorchFunction():
            if not all(map(_is_plain, items_in((args, kwargs), torch.Tensor))):
                self._unjudged.add(str(func))
                return None
            kind = func, kind_of((args, kwargs), self._kinds[func] >= _MOST_KINDS)
            call = Call.of(func, args, kwargs)
            self._kinds[func] += kind not in self._seen
            self._seen[kind] += 1
            if self._seen[kind] > 1 + (sum(item.numel() for item in call.tensors) < _SMALL):
                return None
        if choices.is_random(call) and not choices.is_dropout(call):
            self._random.add(kind)
            return None
        is_custom = func.namespace != "aten"
        if not _can_repeat(call):
            self._unjudged.add(str(func))
            return None
        site, is_forward, before = self._tracer.site(), torch.is_grad_enabled(), None
        with self._apart(func):
            places = places_to_judge(call) if call.is_on_lists else None
            call = call if places is None else call.at(places)
            before = _as_it_is_now(call, is_custom)

        def done(result: Any) -> None:
            with self._apart(func):
                result = [result[place] for place in places] if places and result else result
                if before and self._judge(before, call.outputs(result), site):
                    self._judged.add(kind)
                    if is_forward and not choices.is_random(call):
                        self._judge_derivative(before, list(items_in(result, torch.Tensor)), site)

        return done

    @contextmanager
    def _apart(self, func: Any) -> Iterator[None]:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.set_grad_enabled(False):
            try:
                with warnings.catch_warnings(action="ignore"), Inside(self._tracer, "is_paused"):
                    yield
            except (torch.OutOfMemoryError, MemoryError):
                self._too_large.add(str(func))
            except Exception:  # there is no reference, or it does not take these arguments
                self._unjudged.add(str(func))

    def _judge(self, call: Call, outputs: dict[str, Any], site: Site) -> bool:
        made = list(items_in(outputs, torch.Tensor))
        if not all(map(_is_plain, made)):
            raise NotImplementedError("its results have no plain elements")
        if call.named.get("non_blocking") and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        name, judged_call = str(call.func), call
        if choices.is_dropout(call):
            if wrong := choices.wrong_share(call, outputs):
                self._faults[name] = Fault(_CODE, _sentence(call, site, wrong), site.module)
            if call.name == "bernoulli":
                return True
            judged_call, outputs = choices.given_its_mask(call, outputs), {"result 0": outputs["result 0"]}
        found = judging.judge(judged_call, outputs, reference.replaced_kernels())
        self._sensitivity = max(self._sensitivity, found.sensitivity)
        if (miss := found.miss) and (miss.is_sloppy or miss.is_disputed):
            why = "it keeps its sums in low precision" if miss.is_sloppy else _DISPUTED
            self._notes.setdefault(name, f"{_sentence(call, site, _how(miss))}, as if {why}")
        elif miss:
            self._faults[name] = fault = Fault(_CODE, _sentence(call, site, _how(miss)), site.module)
            self._is_backward_wrong |= site.is_backward
            if judged_call is call and len(self._faults) <= _MOST_SCRIPTS:
                path = self._folder / f"operator-{self._rank}-{len(self._faults)}.py"
                fault.script = script.write(path, call, miss)
        return bool(made)

    def _judge_derivative(self, call: Call, results: list[torch.Tensor], site: Site) -> None:
        """A derivative is a formula, which does not change with sizes as a kernel does."""
        flags = [item for item in call.named.values() if isinstance(item, bool | str | None)]
        kind = call.func, *flags, *((item.ndim, item.requires_grad) for item in call.tensors[:8])
        if kind not in self._sloped and slopes.has_slope(call, results):
            self._sloped.add(kind)
            with suppress(RuntimeError):  # it has no FP64
                if wrong := slopes.wrong_derivative(call):
                    self._derivatives.setdefault(
                        str(call.func), Fault(_CODE, _sentence(call, site, wrong), site.module)
                    )

    def outcome(self) -> Outcome:
        # A wrong kernel also sets the derivatives that use it apart from their slopes.
        derivatives = [fault for name, fault in self._derivatives.items() if name not in self._faults]
        faults = [*self._faults.values(), *([] if self._is_backward_wrong else derivatives)]
        notes = [note for name, note in self._notes.items() if name not in self._faults]
        if self._unjudged:
            notes.append(f"no reference in FP64 could be had for calls of {listed(sorted(self._unjudged))}")
        if self._too_large and not faults:
            reason = f"FP64 ran out of memory for {listed(sorted(self._too_large))}. Audit with a smaller micro-batch"
            return Outcome(NAME, "unable", reason, notes=notes)
        if not self._judged and not faults:
            return Outcome(NAME, "unable", "no operator of the step could be judged", notes=notes)
        tried = f"{len(self._judged):,} kinds of call against FP64"
        tried += f", leaving out {len(self._random):,} with random numbers" * bool(self._random)
        return judged(NAME, tried, self._sensitivity or None, faults, notes)


_DISPUTED = "torch's kernel and its decomposition meant different things: the kernel agrees with itself in FP64"


def _computes(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    if is_collective(func) or func.namespace in ("profiler", "prim", "fsdp", "symm_mem"):
        return False
    return func.namespace != "aten" or not func.__name__.startswith(_WITHOUT_VALUES)


def _can_repeat(call: Call) -> bool:
    """A custom one may hold a collective that no other rank would join, a state, or a buffer for its dtype."""
    if call.func.namespace == "aten":
        return not any(word in call.name for word in _NOT_UNIQUE)
    has_state = any("workspace" in name or isinstance(item, torch.ScriptObject) for name, item in call.named.items())
    return ranks.count() == 1 and not has_state


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_readable(tensor) and tensor.layout == torch.strided


def _as_it_is_now(call: Call, is_custom: bool) -> Call:
    """With copies of what the call will overwrite. One that is not torch's may not say what that is."""
    written = call.tensors if is_custom else items_in([call.named[name] for name in call.written], torch.Tensor)
    storages = {item.untyped_storage() for item in written}

    def kept(tensor: torch.Tensor) -> torch.Tensor:
        return with_strides(tensor) if tensor.untyped_storage() in storages else tensor

    return call.changed(kept)


def _how(miss: Miss) -> str:
    place = int(miss.places[0])
    what = "its result" if miss.output == "result 0" else f"its {miss.output}"
    whose = "FP64" if miss.limits.any() else "the reference"
    return (
        f"is off in {miss.count:,} of the {miss.total:,} elements of {what}"
        + (f", by about {share(miss.error)}" if miss.error < float("inf") else "")
        + f": element {place:,} is {float(miss.real[0]):.7g}, where {whose} gives {float(miss.wanted[0]):.7g}"
    )


def _sentence(call: Call, site: Site, how: str) -> str:
    def described(tensor: torch.Tensor) -> str:
        strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
        return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}{strides}"

    inputs = f" on {listed(list(map(described, call.tensors)), 3)}" if call.tensors else ""
    where = " in the backward pass" * site.is_backward
    where += f" {'of' if site.is_backward else 'in'} {site.module}" if site.module else ""
    return f"{call.func}{inputs}{where}{f' ({site.line})' if site.line else ''} {how}"
