"""`portable()`: the rules, and our own choices wherever torch chooses by device or version above them."""

import importlib
import importlib.util
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NoReturn, Self

import torch

from accuracy_kit import patching
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable import autocast, dtensors, megatron, mode, optimizers, process_groups
from accuracy_kit.portable.composites import COMPOSITES, linear_interpolation, replication_padding


class _Overrides:
    """torch's tables belong to the process, so these hold for all threads while any block is open."""

    lock = threading.Lock()
    users = 0
    undo = ExitStack()


class Portable(mode.PortableMode):
    def __init__(self, on_refusal: Callable[[PortabilityError], Any] | None = None) -> None:
        super().__init__()
        self._on_refusal = on_refusal
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            _acquire()
            stack.callback(_release)
            if not mode.is_active():  # a second mode would put the first one's own FP64 work through the rules
                super().__enter__()
                stack.callback(super().__exit__, None, None, None)
            self._entries.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def refuse(self, message: str) -> NoReturn:
        try:
            super().refuse(message)
        except PortabilityError as error:
            if self._on_refusal:
                self._on_refusal(error)
            raise


def _acquire() -> None:
    with _Overrides.lock:
        if not _Overrides.users:
            with ExitStack() as undo:
                _install(undo)
                _Overrides.undo = undo.pop_all()
        _Overrides.users += 1


def _release() -> None:
    with _Overrides.lock:
        _Overrides.users -= 1
        if not _Overrides.users:
            _Overrides.undo.close()


def _install(undo: ExitStack) -> None:
    def replace(owner: Any, name: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            undo.enter_context(patching.wrapped(owner, name, lambda _, /, *args, **kwargs: value(*args, **kwargs)))
        else:
            undo.enter_context(patching.replaced(owner, name, value))

    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings(action="ignore"):  # torch warns once of any overridden kernel
        for device in ("CPU", "CUDA"):
            for operator, composite in COMPOSITES.items():
                library.impl(operator, composite, f"Autograd{device}", allow_override=True)
            for operator, kernel in autocast.kernels(device):
                library.impl(operator, kernel, f"Autocast{device}")
    for name, step in (("adam", optimizers.adam), ("sgd", optimizers.sgd)):
        for form in ("single_tensor", "multi_tensor", "fused"):
            module = importlib.import_module(f"torch.optim.{name}")
            replace(module, f"_{form}_{name}", dtensors.with_placed_gradients(step))
    undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled kernels would go past the rules
    replace(torch.nn.init, "_no_grad_trunc_normal_", dtensors.any_truncated_normal_)
    process_groups.install(replace)
    undo.enter_context(patching.once_imported(dtensors.MODULE, lambda _: dtensors.install(replace)))
    undo.enter_context(patching.once_imported(megatron.MODULE, lambda _: megatron.install(replace)))
    replace(torch.backends.mha, "_is_fastpath_enabled", False)
    replace(torch.nn.RNNBase, "flatten_parameters", lambda _: None)  # on a GPU it hands the weights to cuDNN
    decompositions = importlib.import_module("torch._decomp.decompositions")
    replace(decompositions, "_upsample_linear_vec", linear_interpolation)
    replace(decompositions, "_replication_pad", replication_padding)
    # Whether that package is installed would decide the order of an einsum's products.
    replace(importlib.import_module("torch.backends.opt_einsum"), "enabled", False)
    if torch.backends.cuda.is_built() and importlib.util.find_spec("triton"):
        kernel = importlib.import_module("triton").JITFunction
        replace(kernel, "run", _refusing(kernel.run))


def _refusing(launch: Callable[..., Any]) -> Callable[..., Any]:
    """A Triton kernel goes past the dispatcher."""

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = kernel.fn.__module__.startswith("accuracy_kit_kernels.")
        if not is_ours and not mode.is_in_users_rule() and (active := mode.current()):
            active.refuse(
                f"the Triton kernel {kernel.fn.__qualname__} has no portable rule. Use torch's operators, make it a "
                'custom operator with a rule, or set numerics = "native".'
            )
        return launch(kernel, *args, **kwargs)

    return run
