"""Keep the tensors of a model's first pass, and of the calls that decode on from it, for `parity`."""

import atexit
import contextlib
import dataclasses
import os
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from multiprocessing import util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit.capture import dtensors, launcher
from accuracy_kit.capture.contents import items_of, tensors_returned
from accuracy_kit.capture.modules import has_weights, modules_of, owners_of, parameters_of, unwrapped
from accuracy_kit.capture.tensors import are_dense, dtype_name, is_freed, tensors_in
from accuracy_kit.errors import RecordError
from accuracy_kit.launch.protocol import stopped_path
from accuracy_kit.parity import given, taps
from accuracy_kit_kernels.dispatch import is_faking, unintercepted

_NUMPY_LACKS = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_INFERENCES = ("_prepare_forward_infra", "_prepare_backward_infra")
_WEIGHT_SAMPLE, _STRIDE = 16, 1_000_003
_MOST_CALLS = 256


@contextlib.contextmanager
def tap(model: nn.Module, out: str | os.PathLike[str]) -> Iterator[None]:
    """Keep each module's output of the first forward pass in the block, and the gradients if a backward follows.

    Calls that decode on from that pass, as `generate` makes them, are kept too.
    `out` is a new folder. Of several ranks, each enters the block with the same one.
    """
    folder = Path(out).absolute()
    if not isinstance(model, nn.Module):
        raise RecordError(f"tap needs a torch.nn.Module, and got a {type(model).__name__}. Pass the model.")
    rank, ranks = launcher.place_in_launch()
    if not _is_free(folder, rank, ranks):
        raise RecordError(f"{out} already exists and is not an empty folder. Give a new one, or remove it.")
    first = _Calls(model, taps.rank_path(folder, rank))
    with (
        nn.modules.module.register_module_forward_pre_hook(first.before),
        nn.modules.module.register_module_forward_hook(first.after),
        first.gradient_hooks,
    ):
        yield
    if first.contents.entries:
        first.finish()
    elif not rank:
        raise RecordError(
            f"no module of the {first.contents.model} gave a tensor within `with tap(...)`, so {out} was not made. "
            "Call the model in the block."
        )


def _is_free(folder: Path, rank: int, ranks: int) -> bool:
    """The other ranks may have written already, and none waits for another."""
    if not folder.is_dir():
        return not folder.exists()
    others = {f"{taps.RANK}{other}" for other in range(1, ranks) if other != rank}
    others |= {taps.LIST, taps.TENSORS, taps.WEIGHTS} if rank else set()
    of_the_first = (f".{taps.LIST}", taps.CALL) if rank else ()
    return all(path.name in others or path.name.startswith(of_the_first) for path in folder.iterdir())


class _Pass:
    def __init__(self, model: nn.Module, folder: Path) -> None:
        self._model, self._folder = unwrapped(model), folder
        modules = [(prefix.removesuffix("."), module) for prefix, module in modules_of({"": model})]
        self._names = {id(module): name for name, module in modules}
        self._classes = {name: f"{type(module).__module__}.{type(module).__name__}" for name, module in modules}
        self.contents = taps.Contents(type(self._model).__name__, ranks=launcher.place_in_launch()[1])
        self.gradient_hooks = contextlib.ExitStack()
        self._calls: list[tuple[nn.Module, list[torch.dtype]]] = []
        self._begun_by: nn.Module | None = None
        self._is_over = False
        self._by_content: dict[Any, taps.Entry] = {}
        self._last: list[tuple[str, taps.Entry | None]] = []
        self._is_result_hidden = False
        self._watched: dict[int, torch.Tensor] = {}
        self._arrived: set[str] = set()
        self._generator = torch.get_rng_state()

    def _is_ours(self, module: nn.Module) -> bool:
        return not torch.compiler.is_compiling() and not self._is_over and id(module) in self._names and not is_faking()

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_ours(module):
            return
        # A script that calls `model.forward` never passes the model's own hooks.
        if not self._calls and module is self._begun_by:
            self._is_over = True
            return
        name, tensors = self._names[id(module)], [tensor for _, tensor in tensors_in("", args)]
        if self._begun_by is None:
            if _is_inferring_shapes():
                return
            self._begun_by, self._generator = module, torch.get_rng_state()
            self._is_result_hidden = module is not self._model and _is_in_forward_of(self._model)
            self.contents.given = self.contents.given or given.given_to(module, args, _on_host, None)
            self._watch(parameters_of({"": self._model}) | {f"input.{at}": item for at, item in enumerate(tensors)})
        maker, dtypes = self._calls[-1] if self._calls else (self._model, [])
        for tensor in tensors:
            if entry := self._keep("input", self._names[id(maker)], tensor, dtypes, name):
                entry.enters_weights |= has_weights(module)
        self._calls.append((module, [item.dtype for item in (*tensors, *module.parameters(recurse=False))]))
        self.contents.is_random |= (
            isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p > 0
        )

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self._is_ours(module) or self._begun_by is None:
            return
        name, dtypes = self._names[id(module)], list[torch.dtype]()
        while any(called is module for called, _ in self._calls):
            called, dtypes = self._calls.pop()
            if called is module:
                break
        # FSDP computes with other parameters than it shows between passes.
        self._watch({f"{name}.{key}".lstrip("."): item for key, item in module.named_parameters(recurse=False)})
        kept = [(key, self._keep("output", name, tensor, dtypes)) for key, tensor in _outputs(output, not self._calls)]
        for entry in (entry for _, entry in kept if entry):
            if has_weights(module) and not entry.leaves_weights:
                entry.leaves_weights, entry.weights = True, _weight_sample(module)
            if name != entry.name and name not in entry.also:
                entry.also.append(name)
        self._last = kept if module is self._model else kept or self._last
        if not self._calls:
            self.contents.is_random |= not torch.equal(self._generator, torch.get_rng_state())
            self._is_over = module is self._model

    def _watch(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items() if torch.is_grad_enabled() else ():
            if tensor.requires_grad and id(tensor) not in self._watched and not nn.parameter.is_lazy(tensor):
                self._watched[id(tensor)] = tensor
                self.gradient_hooks.enter_context(tensor.register_hook(partial(self._on_gradient, name, id(tensor))))

    def _on_gradient(self, name: str, of: int, gradient: torch.Tensor | None) -> None:
        self._is_over = True
        if gradient is not None and name not in self._arrived:
            self._arrived.add(name)
            entry = self._keep("grad", name, gradient.to_dense() if gradient.is_sparse else gradient, [])
            if entry is None:
                self.contents.unread.append(name)
            elif (weight := _on_host(self._watched[of])) is not None and list(weight.shape) == entry.shape:
                _save(taps.weight_path(self._folder, len(self.contents.entries) - 1), weight)
                entry.weight_digest = taps.digest_of(weight)

    def _keep(
        self, kind: Any, name: str, tensor: torch.Tensor, dtypes: list[torch.dtype], read_by: str | None = None
    ) -> taps.Entry | None:
        """Values that pass through several modules are kept once."""
        values = _on_host(tensor)
        if values is None:
            return None
        key = name if kind == "grad" else (tensor.dtype, values.shape, taps.digest_of(values))
        if key not in self._by_content:
            _save(taps.tensor_path(self._folder, len(self.contents.entries)), values)
            precision = _precision(tensor, dtypes)
            entry = taps.Entry(kind, name, dtype_name(tensor.dtype), list(values.shape), precision, read_by)
            entry.module = self._classes.get(name.rpartition(".")[0] if kind == "grad" else name)
            self.contents.entries.append(self._by_content.setdefault(key, entry))
        return self._by_content[key]

    def finish(self) -> None:
        for key, entry in self._last:
            if entry:
                entry.is_result = True
                entry.returned_as.append(key)
        if self._is_result_hidden or not self._last or not all(entry for _, entry in self._last):
            self.contents.unread.append(self.contents.model)
        taps.write(self._folder, self.contents)


class _Decode(_Pass):
    def _watch(self, tensors: dict[str, torch.Tensor]) -> None:
        """The first pass has the gradients."""


class _Calls(_Pass):
    """The first pass, and the calls that follow it for as long as they decode on."""

    _decode: _Decode | None = None
    _may_go_on = True

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        _Pass.before(current := self._decode or self, module, args)
        if torch.compiler.is_compiling() or not (self._may_go_on and current._is_over and module is self._begun_by):
            return
        first, self._may_go_on = self.contents.given, False
        self._end_decode()
        if first and not self._arrived and self.contents.calls < _MOST_CALLS and not is_faking():
            later = given.given_to(module, args, _on_host, len(first.ids))
            if later and given.continues(first, later):
                self._decode = _Decode(self._model, taps.call_path(self._folder, self.contents.calls))
                self._decode._names, self._decode._classes = self._names, self._classes
                self._decode.contents.given, self._may_go_on = later, True
                self._decode.before(module, args)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        _Pass.after(self._decode or self, module, args, output)

    def _end_decode(self) -> None:
        decode, self._decode = self._decode, None
        if decode and decode.contents.entries:
            decode.finish()
            self.contents.calls += 1

    def finish(self) -> None:
        self._end_decode()
        super().finish()


def _save(file: Path, values: np.ndarray) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    np.save(file, values)


def _is_inferring_shapes() -> bool:
    """A stage of torch's pipelines first runs on made-up values."""
    return "torch.distributed.pipelining" in sys.modules and any(
        frame.f_code.co_name in _INFERENCES for frame, _ in traceback.walk_stack(None)
    )


def _is_in_forward_of(model: nn.Module) -> bool:
    """No hook sees what `model.forward(x)` returns. For a Sequential it is the last module's output."""
    return type(model).forward is not nn.Sequential.forward and any(
        frame.f_code.co_name == "forward" and frame.f_locals.get("self") is model
        for frame, _ in traceback.walk_stack(None)
    )


def _outputs(output: Any, is_outermost: bool) -> list[tuple[str, torch.Tensor]]:
    tensors = list(tensors_in("", _opened(output) if is_outermost else output, numbers=is_outermost))
    # A linear layer may leave its bias for the caller to add, as Megatron's do.
    if len(tensors) == 2:
        (key, product), (_, bias) = tensors
        if isinstance(bias, nn.Parameter) and bias.shape == product.shape[-1:]:
            return [(key, product.detach() + bias.detach())]
    return tensors


def _opened(value: Any) -> Any:
    """Unlike a recording, a tap keeps every number among a result's fields, and each tensor as it is."""
    if isinstance(value, dict | list | tuple | SimpleNamespace) or dataclasses.is_dataclass(value):
        return {key: _opened(item) for key, item in items_of(value) if key != "__dict__"}
    return value if isinstance(value, torch.Tensor | int | float) else dict(tensors_returned("", value))


@unintercepted
def _weight_sample(module: nn.Module) -> list[float]:
    weights = [item for item in module._parameters.values() if item is not None]
    weight = max(weights, key=torch.numel) if weights else vars(module)["weight"]
    values = _on_host(weight) if dtype_name(weight.dtype) in taps.PRECISIONS else None
    if values is None or not values.size:
        return []
    return np.nan_to_num(values.flat[np.arange(_WEIGHT_SAMPLE) * _STRIDE % values.size].astype(float)).tolist()


@unintercepted
def _on_host(tensor: torch.Tensor) -> np.ndarray | None:
    if dtensors.is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        return None
    local = dtensors.awaited(dtensors.local_or_itself(tensor))
    if not are_dense([local]) or torch._C._functorch.is_functorch_wrapped_tensor(local) or is_freed(local):
        return None
    # Memory that NumPy has seen can never be resized again, and FSDP frees its weights in that way.
    local = local.detach().to("cpu", copy=True)
    local = torch.view_as_real(local.resolve_conj()) if local.is_complex() else local
    return (local.float() if local.dtype in _NUMPY_LACKS else local).contiguous().numpy(force=True)


def _precision(tensor: torch.Tensor, dtypes: list[torch.dtype]) -> taps.Precision:
    device = tensor.device.type
    cast = [torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else []
    names = {dtype_name(dtype.to_real()) for dtype in (tensor.dtype, *dtypes, *cast)}
    if tensor.is_cuda and "float32" in names and torch.backends.cuda.matmul.allow_tf32:
        names.add("tf32")
    return taps.coarsest("float64", *(precision for precision in taps.PRECISIONS if precision in names))


class _OfCommand:
    """Taps the first model with parameters that is called, until the process ends or an optimizer steps."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pass: _Calls | None = None
        self._rank = 0
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before))
        self._hooks.enter_context(nn.modules.module.register_module_forward_hook(self._after))
        register_optimizer_step_pre_hook(self._stop)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or torch.utils.data.get_worker_info():
            return
        if not self._pass and (parameters := list(module.parameters())) and not is_faking():
            self._begin(next(iter(owners_of(parameters)), module))
        if self._pass:
            self._pass.before(module, args)

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._pass:
            self._pass.after(module, args, output)

    def _begin(self, model: nn.Module) -> None:
        self._rank = launcher.place_in_launch()[0]
        folder = taps.rank_path(self._folder, self._rank)
        with contextlib.suppress(FileExistsError):  # of a rank's several processes, the first one has the tap
            (folder / taps.TENSORS).mkdir(parents=True)
            self._pass = _Calls(model, folder)
            atexit.register(self._finish)
            util.Finalize(None, self._finish, exitpriority=0)  # a forked multiprocessing child skips atexit
            return
        self._hooks.close()

    def _finish(self) -> None:
        first, self._pass = self._pass, None
        if first and first.contents.entries and not hasattr(sys, "last_value"):
            first.gradient_hooks.close()
            first.finish()

    def _stop(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._pass:
            self._finish()
            stopped_path(self._folder, self._rank).touch()


def start() -> None:
    """The launcher has this called as soon as torch is imported."""
    if folder := launcher.out():
        _OfCommand(folder)
