"""Hand the layer's paths to libraries that open files in native code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .calls import absolute
from .layer import Layer
from .leftovers import NATIVE_READ
from .targets import wrap

READ, REPLACE, UPDATE = "read", "replace", "update"


def _if_shared(shared: Any = None, *_: Any, **kwargs: Any) -> str:
    return UPDATE if shared else READ


def _by_mode(mode: str = "r", *_: Any, **kwargs: Any) -> str:
    return READ if mode in ("r", "rb") else REPLACE if mode in ("w", "wb") else UPDATE


# The place and the keyword of each function's path, and its use, which the arguments after it may decide.
_FUNCTIONS: dict[str, tuple[int, str, str | Callable[..., str]]] = {
    "torch:_C.PyTorchFileWriter.__init__": (1, "file_name", REPLACE),
    "torch:_C.PyTorchFileReader.__init__": (1, "file_name", READ),
    "torch:_C.ScriptModule.save": (1, "filename", REPLACE),
    "torch:_C.ScriptFunction.save": (1, "filename", REPLACE),
    "torch:_C.ScriptModule._save_for_mobile": (1, "filename", REPLACE),
    "torch:_C.import_ir_module": (1, "filename", READ),
    "torch:_C._autograd._ProfilerResult.save": (1, "path", REPLACE),
    "torch:_C._distributed_c10d.FileStore.__init__": (1, "file_name", UPDATE),
    "torch:UntypedStorage.from_file": (0, "filename", _if_shared),
    "torch:from_file": (0, "filename", _if_shared),
    "safetensors:serialize_file": (1, "filename", REPLACE),
    "safetensors:safe_open": (0, "filename", READ),
    "tokenizers:Tokenizer.save": (1, "path", REPLACE),
    "tokenizers:Tokenizer.from_file": (0, "path", READ),
    "pyarrow:OSFile": (0, "path", _by_mode),
    "pyarrow:memory_map": (0, "path", _by_mode),
    "pyarrow.parquet:ParquetWriter.__init__": (1, "where", REPLACE),
    "pyarrow.parquet:ParquetFile.__init__": (1, "source", READ),
    "pyarrow.parquet:read_table": (0, "source", READ),
    "h5py:File.__init__": (1, "name", _by_mode),
}


def _located(layer: Layer | None, path: Any, use: str) -> Any:
    if not isinstance(path, (str, os.PathLike)) or "://" in os.fsdecode(path):
        return path
    if use == READ:
        sys.audit(NATIVE_READ, path)
    if layer is None:
        return path
    if use != READ:
        return layer.writable(absolute(path), with_content=use == UPDATE)
    entry = layer.find(absolute(path))
    return layer.real(entry) if entry.is_detour else path


def _redirected(layer: Layer | None, place: int, keyword: str, use: Any, original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("filesystem") is not None and getattr(kwargs["filesystem"], "type_name", "") != "local":
            return original(*args, **kwargs)
        how = use(*args[place + 1 :], **kwargs) if callable(use) else use
        if len(args) > place:
            args = (*args[:place], _located(layer, args[place], how), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _located(layer, kwargs[keyword], how)
        return original(*args, **kwargs)

    return call


def _connecting(layer: Layer, original: Any) -> Any:
    def own(path: str) -> str:
        for journal in ("-wal", "-journal"):  # they hold what the database itself does not have yet
            layer.writable(layer.find(absolute(path)).path + journal)
        return layer.writable(absolute(path))

    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        from urllib.parse import quote, unquote, urlsplit

        name = os.fsdecode(database)
        if name.startswith("file:"):
            address = urlsplit(name)
            if address.path not in ("", ":memory:") and "mode=memory" not in address.query:
                database = f"file:{quote(own(unquote(address.path)))}?{address.query}"
        elif name not in ("", ":memory:"):
            database = own(name)
        return original(database, *args, **kwargs)

    return connect


def install(layer: Layer | None) -> None:
    """Without a layer the kernel redirects, and the reads are only announced."""
    for target, (place, keyword, use) in _FUNCTIONS.items():
        if layer or use == READ:
            wrap(target, functools.partial(_redirected, layer, place, keyword, use))
    if layer:
        for target in ("sqlite3.dbapi2:connect", "sqlite3:connect"):
            wrap(target, functools.partial(_connecting, layer))
