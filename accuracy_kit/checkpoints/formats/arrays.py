"""Read NumPy's .npy and .npz files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from accuracy_kit.checkpoints import file_kinds
from accuracy_kit.checkpoints.stored import Opaque, RawFile, refusing
from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests, limits


def load(file: Path) -> dict[str, Any]:
    """Return the arrays by name. That of an .npy file is mapped, and those of an .npz file are read into memory."""
    problem = f"{file} is damaged or cut short, or holds Python objects, which only running code could load"
    with refusing(problem, "Save it again, with arrays of numbers"):
        return _of_npy(file) if file_kinds.is_npy(file) else _of_npz(file)


def _of_npy(file: Path) -> dict[str, Any]:
    array = np.load(file, mmap_mode="r", allow_pickle=False)
    # np.save can be called again and again on one open file, and np.load sees only the first array.
    has_more = array.offset + array.nbytes < file.stat().st_size
    return {"tensor": array} | ({"digest of the whole file": RawFile.of(file).digest} if has_more else {})


def _of_npz(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > limits.NPZ_BYTES:
        raise RecordError(
            f"{file} unpacks to {size:,} bytes, and the limit for an .npz file is {limits.NPZ_BYTES:,}. "
            "Save it as safetensors or as .npy files, which are not read into memory."
        )
    with np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def comparable(value: Any) -> Any:
    """An array of text, dates or records is no tensor, so its bytes are compared."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "biufc":
        return value
    return Opaque(digests.of_bytes(f"{value.dtype.descr}{value.shape}".encode() + value.tobytes()))
