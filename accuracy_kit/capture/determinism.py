"""Take every deterministic path that there is, and name the operators that have none without stopping for them.

torch offers two modes. The strict one raises at such an operator. The one that only warns also leaves attention
nondeterministic, although it need not be. So the mode warns, and turns strict for the length of attention's operators.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from accuracy_kit import patching

_VARIABLES = {"FLASH_ATTENTION_DETERMINISTIC": "1", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}
_ATTENTION_BACKWARDS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
    "_cudnn_attention_backward",
)
_FLASH_ATTENTION_2 = "flash_attn.flash_attn_interface"
_FLASH_ATTENTIONS = (_FLASH_ATTENTION_2, "flash_attn_interface", "flash_attn.cute.interface")
_FLASH_BACKWARD = re.compile(r"(?:_wrapped)?(_flash_attn(?:_varlen)?_(?:backward|bwd))")
_ALERT = re.compile(r"(.{1,100}?) (?:does not have a deterministic implementation|defaults to a non-deterministic)")
_TURNED_OFF = "any operator, since the script turned torch's deterministic algorithms off"

_named: dict[str, None] = {}
_libraries: list[torch.library.Library] = []


def switch_on() -> None:
    """These are defaults: whatever the script sets itself comes later, and wins."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    patching.once_imported("torch._inductor.config", _steady_the_compiler)
    for name in _FLASH_ATTENTIONS:
        patching.once_imported(name, _steady_flash_attention)
    if torch.backends.cuda.is_built():
        _libraries.append(strict_attention("CUDA", _ATTENTION_BACKWARDS))
    _hear_alerts()


def unsteady_operators() -> list[str]:
    """Those that have run in this process although their results may differ from run to run."""
    return list(_named)


def note_mode() -> None:
    """The training is about to compute."""
    if _alerts.is_heard and not torch.are_deterministic_algorithms_enabled():
        _named[_TURNED_OFF] = None


def _steady_the_compiler(config: Any) -> None:
    """Otherwise it chooses between a kernel's forms by timing them. Even elementwise ones can round differently."""
    config.triton.autotune_pointwise = False
    if hasattr(config, "deterministic"):
        config.deterministic = torch.are_deterministic_algorithms_enabled()


def strict_attention(device: str, backwards: tuple[str, ...]) -> torch.library.Library:
    """In the dispatcher, so that compiled code and DTensors pass here too. It lasts as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    attention = torch.ops.aten.scaled_dot_product_attention.default
    with warnings.catch_warnings(action="ignore"):  # torch warns once of any overridden kernel
        # Here torch chooses a back end, and only the strict mode passes over cuDNN's.
        library.impl(attention, partial(_strictly, attention.decompose), f"Autograd{device}")
        for name in filter(partial(hasattr, torch.ops.aten), backwards):
            operator = getattr(torch.ops.aten, name).default
            library.impl(operator, partial(_backward, operator), "BackendSelect", with_keyset=True)
    return library


def _backward(operator: Any, keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    return _strictly(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def _strictly(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled():
        try:
            with _strict_mode():
                return operator(*args, **kwargs)
        except RuntimeError as error:
            if not re.search(r"(?i)determinis|No (available kernel|viable backend)", str(error)):
                raise
            _named["attention, in the one back end that the script allows"] = None
    return operator(*args, **kwargs)


@contextmanager
def _strict_mode() -> Iterator[None]:
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=True)


def _steady_flash_attention(module: ModuleType) -> None:
    """Its functions have an argument for it, and pay no heed to torch's mode."""
    functions = dict(vars(module))
    for found in filter(None, map(_FLASH_BACKWARD.fullmatch, functions)):
        plain: Any = functions.get(found[1])
        names = list(inspect.signature(getattr(plain, "_init_fn", plain)).parameters) if callable(plain) else []
        if "deterministic" in names:
            steady = partial(_flash_backward, module.__name__, names.index("deterministic"))
            patching.wrapped(module, found[0], steady)


def _flash_backward(home: str, place: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def run(is_deterministic: bool) -> Any:
        if place < len(args):
            return original(*args[:place], is_deterministic, *args[place + 1 :], **kwargs)
        return original(*args, **{**kwargs, "deterministic": is_deterministic})

    if torch.compiler.is_compiling():  # the later releases refuse some shapes, and compiled code has no second try
        return run(True) if home == _FLASH_ATTENTION_2 else original(*args, **kwargs)
    if not torch.are_deterministic_algorithms_enabled():
        return original(*args, **kwargs)
    try:
        return run(True)
    except (RuntimeError, AssertionError) as error:
        if "determinis" not in str(error).lower():
            raise
    _named[f"the backward pass of {home}"] = None
    return run(False)


class _Alerts:
    """Stands where a filter of warnings has its pattern, so it sees each message before any filter acts on it."""

    pattern, is_heard = _ALERT.pattern, False

    def match(self, message: str) -> re.Match[str] | None:
        if found := _ALERT.match(message):
            _named[found[1]] = None
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


_alerts = _Alerts()
_FILTER: Any = ("ignore", _alerts, UserWarning, None, 0)


def _hear_alerts() -> None:
    """A script that ignores all warnings must not hide them, and one that makes errors of them must not fail for us."""

    def stay_first(original: Callable[[], None]) -> None:
        filters: Any = warnings.filters
        if not filters or filters[0] is not _FILTER:
            filters[:] = [_FILTER, *(other for other in filters if other is not _FILTER)]
        original()

    _alerts.is_heard = True
    home: Any = warnings
    for name in ("_filters_mutated", "_filters_mutated_lock_held"):  # the name depends on Python's version
        if hasattr(home, name):
            patching.wrapped(home, name, stay_first)
    home._filters_mutated()
