"""Route every torch operator to its portable rule, or refuse it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import accuracy_kit_kernels
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable import eager_attention, shortcuts
from accuracy_kit.portable.composites import COMPOSITES
from accuracy_kit.portable.numerics import Chosen
from accuracy_kit.portable.rules import variants
from accuracy_kit.portable.rules.registry import RULES, Rule
from accuracy_kit.profile import files
from accuracy_kit_kernels.dispatch import is_faking, is_wrapper

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, *accuracy_kit_kernels.__path__, files.PACKAGE))


class _Thread(threading.local):
    vouched: tuple[OpOverload, ...] = ()
    """The operators whose users' rules are running."""


_thread = _Thread()


class PortableMode(TorchDispatchMode):
    """Applies the rules alone. `portable()` also settles what torch chooses above the dispatcher."""

    has_own_products = True
    """Until a user's rule replaces one."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports the compiler, which takes longer than a small run.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(is_wrapper, types)):
            # A subclass such as DTensor unwraps itself, and its local operators come back here.
            return func(*args, **kwargs) if is_faking() else NotImplemented
        found = RULES.get(func) or variants.derive(func, PortableMode)
        if Chosen.name == "tensor-core" and (follow := eager_attention.follower_of(func, found, args)):
            return follow(lambda *args, **kwargs: self._apply(func, found, args, kwargs), *args, **kwargs)
        return self._apply(func, found, args, kwargs)

    def _apply(self, func: Any, found: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if found is func or func in _thread.vouched or _has_no_values(args, kwargs):
            return func._op(*args, **kwargs)
        if Chosen.name == "tensor-core" and (known := shortcuts.OF_RULES.get(id(func))):
            result = known[1](*args, **kwargs) if known[0] is found else None
            if result is not None:
                return result
        if found is None and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            # Autograd takes these apart before they get here, except in inference mode.
            with self:
                composite = COMPOSITES.get(func)
                return composite(*args, **kwargs) if composite else func._op_dk(_COMPOSITE, *args, **kwargs)
        if found is None and variants.is_tensorless(func):
            with self:  # it may keep tensors of its own
                return variants.run_tensorless(func, *args, **kwargs)
        if found is None:
            self.refuse(
                f"the operator {func} has no portable rule, so its bits may differ between machines. Avoid it, "
                f'register a rule with @portable.rule(torch.ops.{func}), or set numerics = "native".'
            )
        try:
            return found(*args, **kwargs)
        except PortabilityError as error:
            self.refuse(str(error))

    def refuse(self, message: str) -> NoReturn:
        raise PortabilityError(message if "\n" in message else f"{message}\n{_caller()}") from None


def _has_no_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if args and isinstance(args[0], torch.Tensor):
        return args[0].is_meta
    if not kwargs:
        return False
    return getattr(kwargs.get("device"), "type", None) == "meta" or is_faking()


def _caller() -> str:
    """Say which line of the user's called the operator."""
    # A GPU's backward runs on a thread of its own, whose stack has no line of the user's.
    main_frame = sys._current_frames()[threading.main_thread().ident or 0]
    frames = [*traceback.extract_stack(main_frame), *traceback.extract_stack()]
    theirs = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    node = torch._C._current_autograd_node()
    within = f" in {node.name()}, during the backward" if node else ""
    if not theirs:
        return f"It was called{within or ' by torch'}."
    return f"It was called{within} at {theirs[-1].filename}:{theirs[-1].lineno}: {theirs[-1].line}"


def current() -> PortableMode | None:
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, PortableMode))
    return next(modes, None)


def is_in_users_rule() -> bool:
    return bool(_thread.vouched)


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule of operators such as `torch.ops.aten.lgamma.default`.

    What it calls is portable too, except for those operators themselves and Triton kernels: these
    run as they are, and the rule answers for their bits.
    """
    overloads = tuple(overload for operator in operators for overload in _overloads(operator))

    def register(function: Rule) -> Rule:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = _thread.vouched
            _thread.vouched = (*before, *overloads)
            try:
                with PortableMode():
                    return function(*args, **kwargs)
            finally:
                _thread.vouched = before

        RULES.update(dict.fromkeys(overloads, run))
        PortableMode.has_own_products &= {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}.isdisjoint(overloads)
        variants.derive.cache_clear()
        return function

    return register


def _overloads(operator: Any) -> list[OpOverload]:
    operator = getattr(operator, "_opoverload", operator)  # what `torch.library.custom_op` returns
    if isinstance(operator, OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
        return [overload for overload in overloads if not variants.outputs(overload)]
    if not isinstance(operator, OpOverload):
        raise PortabilityError(f"{operator!r} is not an operator. Pass one such as torch.ops.aten.lgamma.default.")
    return [operator]
