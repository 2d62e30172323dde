"""Find the files of a checkpoint, and tell its weights from the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from accuracy_kit.checkpoints import file_kinds
from accuracy_kit.checkpoints.file_kinds import MODEL_FILE, RANK_PIECES
from accuracy_kit.checkpoints.folders import deepspeed, megatron
from accuracy_kit.errors import RecordError
from accuracy_kit.text import parse_json

DCP_METADATA = ".metadata"
FIRST_RANK_METADATA = "__0.metadata"

# A Hugging Face folder may hold one model in several formats. Its loader prefers them in this order.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "model*.bin", "*.pt", "*.pth", "*.ckpt")
_SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,6})(\.\w+)")
_RANK_METADATA = re.compile(r"__\d+\.metadata")
# What a file system, an editor or a profiler leaves behind.
_INCIDENTAL = re.compile(
    r"\.DS_Store|\._.*|\.nfs.*|Thumbs\.db|\.gitattributes|.*\.(pyc|swp|nsys-rep|trace\.json(\.gz)?)"
)
_TOOLS_FOLDERS = (".git", ".cache")


class CheckpointFiles(NamedTuple):
    files: Sequence[Path]
    """The files of the weights."""
    form: Literal["files", "dcp", "megatron_ranks", "deepspeed", "numpy"] = "files"
    promised: Mapping[str, str] | None = None
    """The names that an index lists, each with its file."""
    index_file: Path | None = None
    companions: Sequence[Path] = ()
    """The rest of a training's state, such as optimizer.pt beside the weights."""
    others: Sequence[Path] = ()
    """Second copies of the model, subfolders' files, other libraries' tensor files, settings and text."""
    overridden_by: str | None = None
    """The file beside an index that `from_pretrained` loads in place of the shards."""
    folder: Path | None = None
    """Where the files are, if the path that was given only points there."""
    notes: Sequence[str] = ()
    passed_over: Sequence[Path] = ()
    """What file systems, editors and profilers left."""

    @property
    def is_in_pieces(self) -> bool:
        """Whether the weights are safetensors files that hold each rank's pieces of the tensors."""
        return len(self.files) > 1 and all(RANK_PIECES.fullmatch(file.name) for file in self.files)

    @property
    def lacks_index(self) -> bool:
        return (
            len(self.files) > 1 and not self.index_file and all(MODEL_FILE.fullmatch(file.name) for file in self.files)
        )


def is_dcp_metadata(file: Path) -> bool:
    """Tell whether it is the file that stands for a DCP folder. As in torch, the ranks' common one comes first."""
    return file.name == DCP_METADATA or (file.name == FIRST_RANK_METADATA and _is_saved_by_rank(file.parent))


def _is_saved_by_rank(folder: Path) -> bool:
    names = (file.name for file in folder.glob("__*.metadata"))
    return not (folder / DCP_METADATA).is_file() and any(map(_RANK_METADATA.fullmatch, names))


def metadata_of_ranks(folder: Path) -> list[Path]:
    """Return the ranks' metadata in order. Every rank of which a file is there, and every lower one, must have it."""
    seen = (re.match(r"__(\d{1,9})(_\d+\.distcp|\.metadata)", file.name) for file in folder.iterdir())
    files = []
    for rank in range(max(int(found[1]) for found in seen if found) + 1):
        files.append(folder / f"__{rank}.metadata")
        if not files[-1].is_file():
            raise RecordError(
                f"{folder} has no {files[-1].name}, so the saving of rank {rank} did not finish, or its files were "
                "not copied. Copy all ranks' files."
            )
    return files


def checkpoint_at(path: Path) -> CheckpointFiles | None:
    """A folder is a checkpoint if weights lie directly in it, or if Megatron or DeepSpeed saved it."""
    if path.is_file():
        if is_dcp_metadata(path):
            return CheckpointFiles([path], "dcp")
        if file_kinds.is_safetensors(path) or file_kinds.is_torch_save(path):
            return CheckpointFiles([path])
        is_numpy = file_kinds.is_numpy(path) or file_kinds.starts_with_array(path)
        return CheckpointFiles([path], "numpy") if is_numpy else None
    weights = _weights_in(path)
    if weights.files:
        return _with_the_rest(path, weights, path)
    if megatron.is_root(path):
        folder, reason = megatron.latest_in(path)
        if (weights := _weights_in(folder)).form not in ("dcp", "megatron_ranks"):
            raise RecordError(f"{folder} has neither a .metadata nor mp_rank folders. Copy it whole, or save it again.")
    elif deepspeed.is_root(path):
        folder, reason = deepspeed.latest_in(path)
        weights = _of_deepspeed(folder)
    else:
        return None
    note = f"the weights are those of {folder.name}, {reason}"
    return _with_the_rest(path, weights, folder)._replace(folder=folder, notes=[note])


def _of_deepspeed(tag: Path) -> CheckpointFiles:
    return CheckpointFiles([_require_file(file) for file in deepspeed.files_of(tag)], "deepspeed")


def _weights_in(folder: Path) -> CheckpointFiles:
    if (folder / DCP_METADATA).is_file():
        common = [folder / megatron.COMMON_STATE] if megatron.is_torch_dist(folder) else []
        files = [folder / DCP_METADATA, *folder.glob("*.distcp"), *filter(Path.exists, common)]
        return CheckpointFiles(files, "dcp")
    if _is_saved_by_rank(folder):
        return CheckpointFiles([*metadata_of_ranks(folder), *folder.glob("*.distcp")], "dcp")
    for piece in folder.glob("*.distcp"):
        _require_metadata_beside(piece)
    if megatron.is_torch_dist(folder):
        _require_metadata_beside(folder / megatron.COMMON_STATE)
    files = next((found for pattern in _WEIGHTS if (found := sorted(folder.glob(pattern)))), [])
    if all(map(megatron.is_bookkeeping, files)):
        if ranks := megatron.files_of_ranks(folder):
            return CheckpointFiles(ranks, "megatron_ranks")
        if megatron.is_root(folder):
            files = []
    if all(file.suffix == ".pt" for file in files) and deepspeed.is_tag(folder):
        return _of_deepspeed(folder)
    if files and all(map(deepspeed.is_bookkeeping, files)) and deepspeed.is_root(folder):
        files = []
    indexes = sorted(folder.glob("*.index.json"), key=lambda index: "safetensors" not in index.name)
    weights = CheckpointFiles(files)
    if indexes and (not files or files[0].suffix in indexes[0].name):
        weights = indexed_by(indexes[0], parse_json(indexes[0]))
        unsharded = folder / indexes[0].name.removesuffix(".index.json")
        if unsharded.is_file() and unsharded not in weights.files:
            weights = weights._replace(overridden_by=unsharded.name)
    elif len(files) > 1 and not _SHARD.fullmatch(files[0].name) and files[0].suffix != ".safetensors":
        raise RecordError(f"{folder} holds {len(files)} checkpoint files. Name one, such as {files[0]}.")
    _require_all_shards(weights.files)
    return weights


def _with_the_rest(root: Path, weights: CheckpointFiles, folder: Path) -> CheckpointFiles:
    """`folder` is that of the weights, and may be `root` itself."""
    has_model = any(MODEL_FILE.fullmatch(file.name) for file in weights.files)
    is_per_rank = weights.form == "megatron_ranks"
    companions, others, passed_over = [], [], []
    for file in sorted(set(_files_below(root)).difference(weights.files, [weights.index_file])):
        if file.suffix == ".distcp" or (file.name == megatron.COMMON_STATE and megatron.is_torch_dist(file.parent)):
            _require_metadata_beside(file)  # with which it is read
        elif _RANK_METADATA.fullmatch(file.name) and not file.with_name(DCP_METADATA).is_file():
            _require_metadata_beside(file)
            others += [file] if file.name == FIRST_RANK_METADATA else []  # with which the others are read
        elif _INCIDENTAL.fullmatch(file.name):
            passed_over.append(file)
        elif file.name != megatron.FORMAT_FILE or not megatron.is_torch_dist(file.parent):
            _require_file(file)
            is_second_copy = has_model and MODEL_FILE.fullmatch(file.name)
            is_beside_weights = file.is_relative_to(folder) if is_per_rank else file.parent == folder
            if is_beside_weights and file_kinds.is_meant_for_torch(file) and not is_second_copy:
                companions.append(file)
            else:
                others.append(file)
    return weights._replace(companions=companions, others=others, passed_over=passed_over)


def _files_below(folder: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Unlike a glob, this fails on a folder that cannot be listed."""
    real = folder.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        return
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif path.name not in _TOOLS_FOLDERS:
            yield from _files_below(path, [*above, real])


def _require_metadata_beside(piece: Path) -> None:
    if not any(piece.with_name(name).is_file() for name in (DCP_METADATA, FIRST_RANK_METADATA)):
        raise RecordError(
            f"{piece.parent} has no .metadata, so its saving did not finish, or hidden files were not copied. "
            "Copy it whole."
        )


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise RecordError(f"{path} is not a file. If it is a link, copy what it points to.")
    return path


def indexed_by(index: Path, document: Any) -> CheckpointFiles:
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise RecordError(f"the index {index} has no weight_map from names to files. Save the checkpoint again.")
    for name in (names := sorted(set(places.values()))):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise RecordError(f"the index {index} points outside its folder, to {name!r}. Save the checkpoint again.")
        if not (index.parent / name).is_file():
            raise RecordError(f"the index {index} lists the shard {name}, which is missing. Copy all the shards.")
    return CheckpointFiles([index.parent / name for name in names], "files", places, index)


def _require_all_shards(files: Sequence[Path]) -> None:
    for file in files:
        _require_file(file)
    if files and (first := _SHARD.fullmatch(files[0].name)):
        family = [found for file in files if (found := _SHARD.fullmatch(file.name)) and found[3] == first[3]]
        if RANK_PIECES.fullmatch(files[0].name):  # each rank has a file of the same number
            family = list({found[2]: found for found in family}.values())
        if len(family) < int(first[3]):
            raise RecordError(f"{files[0].parent} has {len(family)} of its {int(first[3])} shards. Copy all of them.")
