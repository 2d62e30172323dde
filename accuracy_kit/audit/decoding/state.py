"""Take a model back to where it was, whatever cache it has kept in itself since."""

import re
from typing import Any

import torch
from torch import nn

from accuracy_kit.audit.precision import widened
from accuracy_kit.audit.tape.copies import is_readable

_CACHED = re.compile(r"cache|past|kv|^_?(keys?|values?|[kv]s?|states?)$")
_LARGEST_BUFFER = 2**22


class State:
    def __init__(self, model: nn.Module) -> None:
        self._tables: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Any, Any, torch.Tensor]] = []
        """What holds each, and its key there."""
        self._seen: set[int] = set()
        for module in model.modules():
            self._keep(vars(module))
            self._keep(module._modules)
            self._keep(module._buffers)

    def _keep(self, table: Any, is_cache: bool = False) -> None:
        if id(table) in self._seen:
            return
        self._seen.add(id(table))
        self._tables.append((table, table.copy()))
        for key, item in table.items() if isinstance(table, dict) else enumerate(table):
            is_cached = is_cache or bool(_CACHED.search(str(key)))
            if isinstance(item, torch.Tensor):
                is_plain = is_readable(item) and not isinstance(item, nn.Parameter) and not item.requires_grad
                if is_plain and (is_cached or item.numel() <= _LARGEST_BUFFER):
                    self._tensors.append((table, key, item))
            elif is_cached and type(item) in (list, dict):
                self._keep(item, True)
            elif is_cached and _CACHED.search(f"{key} {type(item).__name__}".lower()) and not callable(item):
                self._keep(getattr(item, "__dict__", {}), True)

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content) if isinstance(table, dict) else table.extend(content)

    def lend(self, dtype: torch.dtype | None) -> None:
        """The model gets copies of its buffers to write to, which are at least so wide."""
        self.restore()
        copies: dict[int, torch.Tensor] = {}
        for table, key, tensor in self._tensors:
            if id(tensor) not in copies:
                copies[id(tensor)] = (widened(tensor, dtype) if dtype else tensor).clone()
            table[key] = copies[id(tensor)]
