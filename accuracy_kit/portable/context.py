"""`portable()`: the rules, and our own choices wherever torch chooses by device or version above them."""

import importlib
import importlib.util
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, Self

import torch

from accuracy_kit import patching
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable import autocast, dtensors, megatron, mode, optimizers, process_groups, torchao, trl
from accuracy_kit.portable.composites import COMPOSITES, linear_interpolation, replication_padding
from accuracy_kit.portable.numerics import Chosen
from accuracy_kit.records.schema import PORTABLE_NUMERICS


class _Overrides:
    """torch's tables belong to the process, so these hold for all threads while any block is open."""

    lock = threading.Lock()
    users = 0
    undo = ExitStack()


class Portable(mode.PortableMode):
    def __init__(self, on_refusal: Callable[[PortabilityError], Any] | None = None, numerics: str = "portable") -> None:
        if numerics not in PORTABLE_NUMERICS:
            raise PortabilityError(f'there are no numerics {numerics!r:.40}. Choose "portable" or "tensor-core".')
        super().__init__()
        self._on_refusal, self._numerics = on_refusal, numerics
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            _acquire(self._numerics)
            stack.callback(_release)
            if mode.current() is None:  # a second mode would put the first one's own FP64 work through the rules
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


def _acquire(numerics: str) -> None:
    with _Overrides.lock:
        if _Overrides.users and Chosen.name != numerics:
            raise PortabilityError(
                f"{numerics} numerics were asked for while {Chosen.name} numerics hold, and a process has only "
                "one at a time. Name the same in the profile and in every block."
            )
        Chosen.name = numerics
        if not _Overrides.users:
            with ExitStack() as on_failure:
                _install(on_failure.enter_context(_Overrides.undo))
                on_failure.pop_all()
        _Overrides.users += 1


def _release() -> None:
    with _Overrides.lock:
        _Overrides.users -= 1
        if not _Overrides.users:
            _Overrides.undo.close()
            Chosen.name = "portable"


def _install(undo: ExitStack) -> None:
    def apply(changes: Iterable[ExitStack]) -> None:
        for change in changes:
            undo.enter_context(change)

    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings(action="ignore"):  # torch warns once of any overridden kernel
        for device in ("CPU", "CUDA"):
            for operator, composite in COMPOSITES.items():
                library.impl(operator, composite, f"Autograd{device}", allow_override=True)
            for operator, kernel in autocast.kernels(device):
                library.impl(operator, kernel, f"Autocast{device}")
    undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled kernels would go past the rules
    apply(_changes())
    apply(process_groups.changes())
    undo.enter_context(patching.once_imported(dtensors.MODULE, lambda _: apply(dtensors.changes())))

    def follow(name: str, changes: Callable[[Any], Iterable[ExitStack]]) -> None:
        undo.enter_context(patching.once_imported(name, lambda module: apply(changes(module))))

    follow(megatron.MODULE, megatron.changes)
    follow(torchao.MODULE, torchao.changes)
    if Chosen.name == "tensor-core":
        for name, changes in trl.CHANGES.items():
            follow(name, changes)


def _changes() -> Iterator[ExitStack]:
    for name, step in (("adam", optimizers.adam), ("sgd", optimizers.sgd)):
        for form in ("single_tensor", "multi_tensor", "fused"):
            module = importlib.import_module(f"torch.optim.{name}")
            yield _stand_in(module, f"_{form}_{name}", partial(dtensors.with_placed_gradients, step))
    yield _stand_in(torch.nn.init, "_no_grad_trunc_normal_", dtensors.any_truncated_normal_)
    yield patching.replaced(torch.backends.mha, "_is_fastpath_enabled", False)
    yield _stand_in(torch.nn.RNNBase, "flatten_parameters", lambda _: None)  # on a GPU it hands the weights to cuDNN
    decompositions = importlib.import_module("torch._decomp.decompositions")
    yield _stand_in(decompositions, "_upsample_linear_vec", linear_interpolation)
    yield _stand_in(decompositions, "_replication_pad", replication_padding)
    # Whether that package is installed would decide the order of an einsum's products.
    yield patching.replaced(importlib.import_module("torch.backends.opt_einsum"), "enabled", False)
    if torch.backends.cuda.is_built() and importlib.util.find_spec("triton"):
        yield patching.wrapped(importlib.import_module("triton").JITFunction, "run", _launch_or_refuse)


def _stand_in(owner: Any, name: str, function: Callable[..., Any]) -> ExitStack:
    return patching.wrapped(owner, name, lambda _, /, *args, **kwargs: function(*args, **kwargs))


def _launch_or_refuse(launch: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A Triton kernel goes past the dispatcher."""
    is_ours = kernel.fn.__module__.startswith("accuracy_kit_kernels.")
    if not is_ours and not mode.is_in_users_rule() and (active := mode.current()):
        active.refuse(
            f"the Triton kernel {kernel.fn.__qualname__} has no portable rule. Use torch's operators, make it a "
            'custom operator with a rule, or set numerics = "native".'
        )
    return launch(kernel, *args, **kwargs)
