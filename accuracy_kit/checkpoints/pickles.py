"""The one unpickler for others' files. It runs nothing that a pickle names.

Tensors, arrays and plain containers are rebuilt. Every other class or function becomes a `Foreign`, which only keeps
what it is given. This module is also what torch's readers take as their `pickle_module`.
"""

import io
import pickle
import re
import sys
import tarfile
import zipfile
from _compat_pickle import IMPORT_MAPPING
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import serialization


class TorchScriptError(ValueError):
    """The archive holds a program beside its tensors."""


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


class Builder(Foreign):
    """It stands for a class or function whose results are rebuilt, so it has no instances."""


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


def _bytearray(data: Any = b"", *_: str) -> bytearray:
    return bytearray(data, "latin1") if isinstance(data, str) else bytearray(memoryview(data))


_TENSOR_BUILDERS = ("tensor", "tensor_v2", "tensor_v3", "qtensor", "sparse_tensor", "meta_tensor_no_storage")
_PARAMETERS = ("_utils._rebuild_parameter", "_utils._rebuild_parameter_with_state", "nn.parameter.Parameter")
_CONSTANTS = {
    **{f"torch.{name}": value for name, value in vars(torch).items() if type(value) in (torch.dtype, torch.qscheme)},
    "torch.storage.UntypedStorage": serialization.StorageType("ByteStorage"),
}
_PLAIN: dict[str, Callable[..., Any]] = {
    **{f"torch._utils._rebuild_{name}": getattr(torch._utils, f"_rebuild_{name}") for name in _TENSOR_BUILDERS},
    **{f"torch.{name}": lambda data, *_: data for name in _PARAMETERS},
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype=dtype),
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
    "torch.serialization._get_layout": serialization._get_layout,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytearray": _bytearray,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    **_PLAIN,
    "torch.storage._load_from_bytes": lambda content: load_torch_save(io.BytesIO(content)),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
    "numpy.core.numeric._frombuffer": _array,
    "builtins.frozenset": frozenset,
    "builtins.bytes": lambda: b"",
}


def is_plain(origin: str) -> bool:
    """Whether it is among the names that torch itself loads with `weights_only`."""
    return origin in _PLAIN or origin in _CONSTANTS or origin == "torch.Tensor"


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], encoding: str = "utf-8", admits: Callable[[str], bool] | None = None) -> None:
        """`admits` is for a format that has a closed list of names. Any other then raises UnpicklingError."""
        super().__init__(file, encoding=encoding)
        self._admits = admits

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{IMPORT_MAPPING.get(module, module).replace('numpy._core', 'numpy.core')}.{name}"
        if self._admits and not self._admits(origin):
            raise pickle.UnpicklingError(f"it names {origin}, which is no part of its format")
        if origin in _CONSTANTS:
            return _CONSTANTS[origin]
        # A pickle could set attributes on a function, and cannot on such a class.
        if build := _BUILDERS.get(origin):
            return type("Builder", (Builder,), {"origin": origin, "__new__": lambda _, *arguments: build(*arguments)})
        return type("Foreign", (Foreign,), {"origin": origin})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def load_plain_pickle(file: IO[bytes]) -> Any:
    """All of the file must be one pickle. joblib, for one, writes raw arrays amid it."""
    loaded = load(file, encoding="latin1")
    if file.read(1):
        raise ValueError("more follows its pickle")
    return loaded


def load_torch_save(file: Any, mapping: torch.UntypedStorage | None = None, **options: Any) -> Any:
    """This is `torch.load`, less the ways in which that runs TorchScript or unpacks a tar file on the disk.

    The tensors are views of `mapping`, if that is given, which has the bytes from the file's present place on.
    """
    if serialization._is_zipfile(file):
        with serialization._open_zipfile_reader(file) as archive:
            if serialization._is_torchscript_zip(archive):
                raise TorchScriptError("it is TorchScript")
            return serialization._load(archive, "cpu", sys.modules[__name__], overall_storage=mapping, **options)
    if tarfile.is_tarfile(file):
        raise ValueError("it is a tar file")
    return serialization._legacy_load(file, "cpu", sys.modules[__name__], **options)


def load_torch_file(path: Path) -> Any:
    with path.open("rb") as file:
        is_mappable = serialization._is_zipfile(file) and _is_uncompressed(path)
        return load_torch_save(file, mapped(path) if is_mappable else None)


def _is_uncompressed(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def mapped(path: Path) -> torch.UntypedStorage:
    return torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)  # type: ignore[return-value]
