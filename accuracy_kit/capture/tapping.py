"""Keep the tensors of a model's first pass, for `parity`."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing import util
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit.capture import dtensors, launcher
from accuracy_kit.capture.modules import has_weights, modules_of, owners_of, parameters_of, unwrapped
from accuracy_kit.capture.tensors import are_dense, dtype_name, is_freed, tensors_in
from accuracy_kit.errors import RecordError
from accuracy_kit.launch.protocol import stopped_path
from accuracy_kit.records import taps
from accuracy_kit_kernels.dispatch import is_faking, unintercepted

_NUMPY_LACKS = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


@contextlib.contextmanager
def tap(model: nn.Module, out: str | os.PathLike[str]) -> Iterator[None]:
    """Keep each module's output of the first forward pass in the block, and the gradients if a backward follows.

    `out` is a new folder. Of several ranks, only the first writes.
    """
    folder = Path(out).absolute()
    if not isinstance(model, nn.Module):
        raise RecordError(f"tap needs a torch.nn.Module, and got a {type(model).__name__}. Pass the model.")
    if launcher.place_in_launch()[0]:
        yield
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RecordError(f"{out} already exists and is not an empty folder. Give a new one, or remove it.")
    first = _Pass(model, folder)
    with (
        nn.modules.module.register_module_forward_pre_hook(first.before),
        nn.modules.module.register_module_forward_hook(first.after),
        first.gradient_hooks,
    ):
        yield
    if not first.contents.entries:
        raise RecordError(
            f"no module of the {first.contents.model} gave a tensor within `with tap(...)`, so {out} was not made. "
            "Call the model in the block."
        )
    first.finish()


class _Pass:
    def __init__(self, model: nn.Module, folder: Path) -> None:
        self._model, self._folder = unwrapped(model), folder
        self._names = {id(module): prefix.removesuffix(".") for prefix, module in modules_of({"": model})}
        self.contents = taps.Contents(type(self._model).__name__, ranks=launcher.place_in_launch()[1])
        self.gradient_hooks = contextlib.ExitStack()
        self._calls: list[tuple[nn.Module, list[torch.dtype]]] = []
        self._begun_by: nn.Module | None = None
        self._is_over = False
        self._by_content: dict[Any, taps.Entry] = {}
        self._last: list[taps.Entry] = []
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
        name, given = self._names[id(module)], [tensor for _, tensor in tensors_in("", args)]
        if self._begun_by is None:
            self._begun_by, self._generator = module, torch.get_rng_state()
            self._watch(parameters_of({"": self._model}) | {f"input.{at}": item for at, item in enumerate(given)})
        maker, dtypes = self._calls[-1] if self._calls else (self._model, [])
        for tensor in given:
            if entry := self._keep("input", self._names[id(maker)], tensor, dtypes, name):
                entry.enters_weights |= has_weights(module)
        self._calls.append((module, [item.dtype for item in (*given, *module.parameters(recurse=False))]))
        self.contents.is_random |= (
            isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p > 0
        )

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self._is_ours(module):
            return
        name, dtypes = self._names[id(module)], list[torch.dtype]()
        while any(called is module for called, _ in self._calls):
            called, dtypes = self._calls.pop()
            if called is module:
                break
        # FSDP computes with other parameters than it shows between passes.
        self._watch({f"{name}.{key}".lstrip("."): item for key, item in module.named_parameters(recurse=False)})
        kept = [entry for tensor in _outputs(output) if (entry := self._keep("output", name, tensor, dtypes))]
        for entry in kept:
            entry.leaves_weights |= has_weights(module)
            if name != entry.name and name not in entry.also:
                entry.also.append(name)
        self._last = kept or self._last
        if not self._calls:
            self.contents.is_random |= not torch.equal(self._generator, torch.get_rng_state())
            self._is_over = module is self._model

    def _watch(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items() if torch.is_grad_enabled() else ():
            if tensor.requires_grad and id(tensor) not in self._watched and not nn.parameter.is_lazy(tensor):
                self._watched[id(tensor)] = tensor
                self.gradient_hooks.enter_context(tensor.register_hook(partial(self._on_gradient, name)))

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        self._is_over = True
        if gradient is not None and name not in self._arrived:
            self._arrived.add(name)
            self._keep("grad", name, gradient.to_dense() if gradient.is_sparse else gradient, [])

    def _keep(
        self, kind: Any, name: str, tensor: torch.Tensor, dtypes: list[torch.dtype], read_by: str | None = None
    ) -> taps.Entry | None:
        """Values that pass through several modules are kept once."""
        values = _on_host(tensor)
        if values is None:
            return None
        key = name if kind == "grad" else (tensor.dtype, values.shape, xxhash.xxh3_128_digest(values.reshape(-1).data))
        if key not in self._by_content:
            file = taps.tensor_path(self._folder, len(self.contents.entries))
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, values)
            precision = _precision(tensor, dtypes)
            entry = taps.Entry(kind, name, dtype_name(tensor.dtype), list(values.shape), precision, read_by)
            self.contents.entries.append(self._by_content.setdefault(key, entry))
        return self._by_content[key]

    def finish(self) -> None:
        for entry in self._last:
            entry.is_result = True
        taps.write(self._folder, self.contents)


def _outputs(output: Any) -> list[torch.Tensor]:
    tensors = [tensor for _, tensor in tensors_in("", output)]
    # A linear layer may leave its bias for the caller to add, as Megatron's do.
    if len(tensors) == 2 and isinstance(tensors[1], nn.Parameter) and tensors[1].shape == tensors[0].shape[-1:]:
        return [tensors[0].detach() + tensors[1].detach()]
    return tensors


@unintercepted
def _on_host(tensor: torch.Tensor) -> np.ndarray | None:
    if dtensors.is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        return None
    local = dtensors.awaited(dtensors.local_or_itself(tensor))
    if not are_dense([local]) or torch._C._functorch.is_functorch_wrapped_tensor(local) or is_freed(local):
        return None
    local = local.detach().cpu()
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
        self._pass: _Pass | None = None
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
        if launcher.place_in_launch()[0] == 0:
            with contextlib.suppress(FileExistsError):  # of several processes, the first one has the tap
                (self._folder / taps.TENSORS).mkdir()
                self._pass = _Pass(model, self._folder)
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
            stopped_path(self._folder, 0).touch()


def start() -> None:
    """The launcher has this called as soon as torch is imported."""
    if folder := launcher.out():
        _OfCommand(folder)
