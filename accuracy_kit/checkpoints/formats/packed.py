"""Take apart the pickles that a state_dict keeps as bytes, as Transformer Engine does with its FP8 `_extra_state`.

Such a pickle names each of its tensors by an address, so its bytes differ between equal states.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from accuracy_kit.checkpoints import pickles
from accuracy_kit.checkpoints.stored import Entries, Stored, entries_of, refusing
from accuracy_kit.errors import RecordError
from accuracy_kit.records.entry_names import UNPACKED

_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK")


def unpacked(entries: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, entry in entries:
        parts = _within(content) if (content := _content(entry)) else []
        if any(isinstance(part, Stored) for _, part in parts):
            yield from ((f"{name}{UNPACKED}{inner}", part) for inner, part in parts)
        else:
            yield name, entry


def _content(entry: Any) -> bytes | None:
    if isinstance(entry, bytes | bytearray):
        return bytes(entry) if entry.startswith(_STARTS) else None
    if not isinstance(entry, Stored) or entry.dtype != torch.uint8 or len(entry.shape) != 1 or entry.size < 2:
        return None
    is_packed = entry.read((slice(0, 2),)).numpy().tobytes() in _STARTS
    return entry.tensor().numpy().tobytes() if is_packed else None


def _within(content: bytes) -> Entries:
    load = pickles.load_torch_save if content.startswith(b"PK") else pickles.load_plain_pickle
    with suppress(RecordError), refusing("it only starts like a pickle"):
        return entries_of("", load(io.BytesIO(content)))
    return []
