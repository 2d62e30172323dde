"""Tell from their content what files hold."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit.errors import RecordError
from accuracy_kit.readers import text
from accuracy_kit.readers.curves import parse_json

LFS_POINTER = b"version https:"
# A Hugging Face folder may hold one model in several formats. Its loader prefers them in this order.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "model*.bin", "*.pt", "*.pth", "*.ckpt")
_MODEL = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(bin|safetensors)")
_SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,6})(\.\w+)")


class CheckpointFiles(NamedTuple):
    files: Sequence[Path]
    promised: Sequence[str] = ()
    """The names that an index lists."""
    is_distributed: bool = False
    companions: Sequence[Path] = ()
    """The rest of a training's state, such as optimizer.pt beside the weights."""
    others: Sequence[Path] = ()
    """Second copies of the model, and tensor files in subfolders."""


def start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(16)


def is_safetensors(file: Path) -> bool:
    start = start_of(file)
    return start[4:9] == b"\0\0\0\0{"


def is_json(file: Path) -> bool:
    """Perhaps below a header, or behind a launcher's prefixes."""
    lines = (text.without_prefixes(line).strip() for line in text.clean_lines(file))
    first = [line for _, line in zip(range(20), filter(None, lines), strict=False)]
    return any(re.match(r'\{\s*("|\}|$)', line) for line in first)


def _is_torch_save(file: Path) -> bool:
    start = start_of(file)
    if not start.startswith(b"PK"):
        return start[:1] == b"\x80" and start[1:2] in b"\x02\x03\x04\x05"
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        with file.open("rb") as stream:
            return b"/data.pkl" in stream.read(512)  # cut short, which its reader will say


def checkpoint_at(path: Path) -> CheckpointFiles | None:
    if path.is_file():
        if path.name == ".metadata":
            return CheckpointFiles([path], is_distributed=True)
        return CheckpointFiles([path]) if is_safetensors(path) or _is_torch_save(path) else None
    if (path / ".metadata").is_file():
        return _in_folder(path, CheckpointFiles([path / ".metadata", *path.glob("*.distcp")], is_distributed=True))
    if any(path.glob("*.distcp")):
        raise RecordError(
            f"{path} has no .metadata, so its saving did not finish, or hidden files were not copied. Copy it whole."
        )
    files = next((found for pattern in _WEIGHTS if (found := sorted(path.glob(pattern)))), [])
    indexes = sorted(path.glob("*.index.json"), key=lambda index: "safetensors" not in index.name)
    promised: Sequence[str] = ()
    if indexes and (not files or files[0].suffix in indexes[0].name):
        listed = indexed_by(indexes[0], parse_json(indexes[0]))
        # Beside an index, a file of the same family is a stale or a second copy of the model.
        files, promised = list(listed.files), listed.promised
    elif len(files) > 1 and not _SHARD.fullmatch(files[0].name) and files[0].suffix != ".safetensors":
        raise RecordError(f"{path} holds {len(files)} checkpoint files. Name one, such as {files[0]}.")
    _require_all_shards(files)
    return _in_folder(path, CheckpointFiles(files, promised)) if files else None


def _in_folder(folder: Path, found: CheckpointFiles) -> CheckpointFiles:
    nearby = sorted({*folder.glob("*"), *folder.glob("*/*")} - {*found.files})
    files = (file for file in nearby if file.is_file() and file.suffix != ".distcp")
    rest = list(filter(_is_meant_for_tensors, files))
    has_model = any(_MODEL.fullmatch(file.name) for file in found.files)
    companions = [file for file in rest if file.parent == folder and not (has_model and _MODEL.fullmatch(file.name))]
    return found._replace(companions=companions, others=sorted({*rest} - {*companions}))


def _is_meant_for_tensors(file: Path) -> bool:
    """Also by its name, or one whose saving failed would pass as absent. Raw data is named .bin too."""
    if file.suffix in (".safetensors", ".pt", ".pth", ".ckpt") or is_safetensors(file) or _is_torch_save(file):
        return True
    return file.suffix == ".bin" and (len(start := start_of(file)) < 16 or start.startswith((b"PK", LFS_POINTER)))


def indexed_by(index: Path, document: Any) -> CheckpointFiles:
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise RecordError(f"the index {index} has no weight_map from names to files. Save the checkpoint again.")
    for name in sorted(set(places.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise RecordError(f"the index {index} points outside its folder, to {name!r}. Save the checkpoint again.")
        if not (index.parent / name).is_file():
            raise RecordError(f"the index {index} lists the shard {name}, which is missing. Copy all the shards.")
    return CheckpointFiles([index.parent / name for name in sorted(set(places.values()))], list(places))


def _require_all_shards(files: Sequence[Path]) -> None:
    for file in files:
        if not file.is_file():
            raise RecordError(f"{file} is not a file. If it is a link, copy what it points to.")
    if files and (first := _SHARD.fullmatch(files[0].name)):
        family = [found for file in files if (found := _SHARD.fullmatch(file.name)) and found[3] == first[3]]
        if len(family) < int(first[3]):
            raise RecordError(f"{files[0].parent} has {len(family)} of its {int(first[3])} shards. Copy all of them.")
