"""Unpickle without running what a pickle names.

Tensors, arrays and plain containers are rebuilt. Every other class or function becomes a `Foreign`, which only keeps
what it is given. This module is also what `torch.load` takes as its `pickle_module`.
"""

import io
import pickle
import re
import sys
from _compat_pickle import IMPORT_MAPPING
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch


class Foreign:
    """An inert stand-in for an object, or for the result of a call."""

    origin = ""
    arguments: tuple[Any, ...]
    state: Any
    contents: dict[Any, Any]
    """Its items, if it was a dictionary or a list of some class."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Foreign":
        self = super().__new__(cls)
        self.arguments = (*arguments, keywords) if keywords else arguments
        self.state = None
        self.contents = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.contents[len(self.contents)] = value

    def __call__(self, *arguments: Any) -> "Foreign":
        return type(self)(self, *arguments)

    def __repr__(self) -> str:
        # A member of an enumeration may be a key, and so part of a name.
        return f"{self.origin}{self.arguments!r}"


class PickledArray(Foreign):
    def value(self) -> Any:
        *_, shape, dtype, is_fortran, data = self.state
        return _array(data, dtype, shape, "F" if is_fortran else "C")


def _number_code(dtype: Foreign) -> str | None:
    code = f"{dtype.state[1]}{dtype.arguments[0]}"
    return code if re.fullmatch(r"[<>|]([biuf][1248]|c8|c16)", code) else None


def _array(data: Any, dtype: Foreign, shape: tuple[int, ...], order: Any, axes: Any = None) -> Any:
    if isinstance(data, list):  # an array of objects
        return data
    if not (code := _number_code(dtype)):
        return np.frombuffer(data, np.uint8)
    flat = np.frombuffer(data, code)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _scalar(dtype: Foreign, data: Any) -> Any:
    code = _number_code(dtype)
    return np.frombuffer(data, code).item() if code else data


def _tensor_subclass(rebuild: Callable[..., Any], _: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    tensor = rebuild(*arguments)
    if isinstance(tensor, Foreign):  # a wrapper, whose data is in its attributes
        tensor.state = state
    return tensor


def _storage(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


_TENSOR_BUILDERS = ("tensor", "tensor_v2", "tensor_v3", "qtensor", "sparse_tensor", "meta_tensor_no_storage")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"torch._utils._rebuild_{name}": getattr(torch._utils, f"_rebuild_{name}") for name in _TENSOR_BUILDERS},
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
    "torch.storage._load_from_bytes": _storage,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
    "numpy.core.numeric._frombuffer": _array,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = IMPORT_MAPPING.get(module, module).replace("numpy._core", "numpy.core")
        origin = f"{module}.{name}"
        if function := _FUNCTIONS.get(origin):
            # A pickle can set attributes on whatever it is handed, so it never gets the function itself.
            return lambda *arguments: function(*arguments)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype | torch.qscheme):
            return vars(torch)[name]
        if origin == "torch.storage.UntypedStorage":
            return torch.serialization.StorageType("ByteStorage")
        return type("Foreign", (Foreign,), {"origin": origin})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def load_torch_save(source: Any, mmap: bool) -> Any:
    """Load with torch's own guard, and with stand-ins if that refuses something which the pickle names."""
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:  # TorchScript, which torch would compile, has raised another error by now
        if isinstance(source, io.BytesIO):
            source.seek(0)
        return torch.load(source, "cpu", sys.modules[__name__], weights_only=False, mmap=mmap)
