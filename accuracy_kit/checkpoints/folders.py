"""Find the files of a checkpoint, and tell what each of them holds."""

import codecs
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit.checkpoints.formats import deepspeed_folders, megatron_folders
from accuracy_kit.errors import RecordError
from accuracy_kit.text import parse_json
from accuracy_kit.text import start_of as start_of

LFS_POINTER = b"version https:"
DCP_METADATA = ".metadata"
FIRST_RANK_METADATA = "__0.metadata"
RANK_PIECES = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
"""What torch's HuggingFaceStorageWriter calls the files of one rank."""
TRAINING_ARGUMENTS, TRAINER_STATE = "training_args.bin", "trainer_state.json"
ABOVE = "../"
"""It starts the name of a file that lies in a framework's root, outside the save that the root points to."""
TORCH_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
MODEL_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(bin|safetensors)")

# A Hugging Face folder may hold one model in several formats. Its loader prefers them in this order.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "model*.bin", "*.pt", "*.pth", "*.ckpt")
_SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,6})(\.\w+)")
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_OTHER_TENSOR_SUFFIX = re.compile(
    r"\.(bin|np[yz]|pkl|pickle|joblib|gguf|ggml|onnx|onnx_data|data|h5|hdf5|keras|msgpack|pb|tflite|ot|pt2|pte|nemo"
    r"|mlmodel|engine|pdparams|pdopt|data-\d+-of-\d+|(pt|pth|ckpt|bin|safetensors)\.(gz|xz|bz2|zst|zip|tar))$"
)
_NO_STATE = re.compile(
    r".*\.(log|out|err|txt|md|csv|jsonl?|ya?ml|html|pdf|png|jpe?g|gif|mp4|wandb)"
    r"|events\.out\.tfevents\..*|records\.parquet"
    r"|(tokenizer|spiece|spm|sentencepiece).*\.model(\.v\d+)?|.*\.spm"
)
# What a file system, an editor or a profiler leaves behind.
_INCIDENTAL = re.compile(
    r"\.DS_Store|\._.*|\.nfs.*|Thumbs\.db|\.gitattributes|.*\.(pyc|swp|nsys-rep|trace\.json(\.gz)?)"
)
_TOOLS_FOLDERS = (".git", ".cache")


class CheckpointFiles(NamedTuple):
    files: Sequence[Path]
    """The files of the weights."""
    promised: Mapping[str, str] | None = None
    """The names that an index lists, each with its file."""
    index_file: Path | None = None
    is_distributed: bool = False
    companions: Sequence[Path] = ()
    """The rest of a training's state, such as optimizer.pt beside the weights."""
    others: Sequence[Path] = ()
    """Second copies of the model, subfolders' files, other libraries' tensor files, settings and text."""
    overridden_by: str | None = None
    """The file beside an index that `from_pretrained` loads in place of the shards."""
    is_per_rank: bool = False
    """Whether each file of the weights is one rank's, in Megatron's legacy format."""
    is_deepspeed: bool = False
    """Whether the files are those of a DeepSpeed tag, which hold the weights in slices."""
    folder: Path | None = None
    """Where the files are, if the path that was given only points there."""
    notes: Sequence[str] = ()
    passed_over: Sequence[Path] = ()
    """What file systems, editors and profilers left."""
    is_numpy: bool = False

    @property
    def is_in_pieces(self) -> bool:
        """Whether the weights are safetensors files that hold each rank's pieces of the tensors."""
        return len(self.files) > 1 and all(RANK_PIECES.fullmatch(file.name) for file in self.files)

    @property
    def lacks_index(self) -> bool:
        return (
            len(self.files) > 1 and not self.index_file and all(MODEL_FILE.fullmatch(file.name) for file in self.files)
        )


def is_consolidated_piece(label: str) -> bool:
    return bool(re.fullmatch(f"sharded/{RANK_PIECES.pattern}", label))


def is_safetensors(file: Path) -> bool:
    return starts_safetensors(start_of(file))


def starts_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def is_npy(file: Path) -> bool:
    return start_of(file).startswith(b"\x93NUMPY")


def is_numpy(file: Path) -> bool:
    return is_npy(file) or (file.suffix == ".npz" and start_of(file).startswith(b"PK"))


def _starts_with_array(file: Path) -> bool:
    """Tell an .npz file under any name, and even if it is cut, by the name in the first header of the archive."""
    start = start_of(file, 1 << 12)
    name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    return start.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def is_config(name: str) -> bool:
    return name.endswith("config.json")


def is_trainer_file(name: str) -> bool:
    return name.rpartition("/")[2] in (TRAINING_ARGUMENTS, TRAINER_STATE)


def is_settings(name: str) -> bool:
    return is_config(name) or is_trainer_file(name)


def is_trainer_state(file: Path) -> bool:
    return file.name == TRAINER_STATE and b'"global_step"' in start_of(file, 1 << 16)


def is_dcp_metadata(file: Path) -> bool:
    """Tell whether it is the file that stands for a DCP folder. As in torch, the ranks' common one comes first."""
    return file.name == DCP_METADATA or (file.name == FIRST_RANK_METADATA and _is_saved_by_rank(file.parent))


def _is_saved_by_rank(folder: Path) -> bool:
    return not (folder / DCP_METADATA).is_file() and any(map(_is_rank_metadata, folder.glob("__*.metadata")))


def _is_rank_metadata(file: Path) -> bool:
    return bool(_RANK_METADATA.fullmatch(file.name))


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


def is_meant_for_torch(file: Path) -> bool:
    """Its name counts too, or a file whose saving failed would pass as absent. But raw data is named .bin as well."""
    if file.suffix in TORCH_SUFFIXES or is_safetensors(file) or _is_torch_save(file):
        return True
    start = start_of(file)
    return file.suffix == ".bin" and (len(start) < 16 or start.startswith((b"PK", LFS_POINTER)))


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
    """Return the files of the checkpoint at `path`. A folder is one if weights lie directly in it, or
    if Megatron or DeepSpeed saved it.
    """
    if path.is_file():
        if is_dcp_metadata(path):
            return CheckpointFiles([path], is_distributed=True)
        if is_safetensors(path) or _is_torch_save(path):
            return CheckpointFiles([path])
        return CheckpointFiles([path], is_numpy=True) if is_numpy(path) or _starts_with_array(path) else None
    weights = _weights_in(path)
    if not weights.files and megatron_folders.is_root(path):
        return _latest_in(path)
    if not weights.files and deepspeed_folders.is_root(path):
        tag, note = deepspeed_folders.latest_in(path)
        return _in_root(path, tag, _of_deepspeed(tag), note)
    return _with_the_rest(path, weights) if weights.files else None


def _latest_in(root: Path) -> CheckpointFiles:
    folder, note = megatron_folders.latest_in(root)
    weights = _weights_in(folder)
    if not weights.is_distributed and not weights.is_per_rank:
        raise RecordError(f"{folder} has neither a .metadata nor mp_rank folders. Copy it whole, or save it again.")
    return _in_root(root, folder, weights, note)


def _in_root(root: Path, folder: Path, weights: CheckpointFiles, note: str) -> CheckpointFiles:
    found = _with_the_rest(root, weights, folder)
    return found._replace(folder=folder, notes=[note])


def _of_deepspeed(tag: Path) -> CheckpointFiles:
    files = deepspeed_folders.files_of(tag)
    for file in files:
        _require_file(file)
    return CheckpointFiles(files, is_deepspeed=True)


def _weights_in(folder: Path) -> CheckpointFiles:
    if (folder / DCP_METADATA).is_file():
        common = [folder / megatron_folders.COMMON_STATE] if megatron_folders.is_torch_dist(folder) else []
        files = [folder / DCP_METADATA, *folder.glob("*.distcp"), *filter(Path.exists, common)]
        return CheckpointFiles(files, is_distributed=True)
    if _is_saved_by_rank(folder):
        return CheckpointFiles([*metadata_of_ranks(folder), *folder.glob("*.distcp")], is_distributed=True)
    for piece in folder.glob("*.distcp"):
        _require_metadata_beside(piece)
    if megatron_folders.is_torch_dist(folder):
        _require_metadata_beside(folder / megatron_folders.COMMON_STATE)
    files = next((found for pattern in _WEIGHTS if (found := sorted(folder.glob(pattern)))), [])
    if all(map(megatron_folders.is_bookkeeping, files)):
        if ranks := megatron_folders.files_of_ranks(folder):
            return CheckpointFiles(ranks, is_per_rank=True)
        if megatron_folders.is_root(folder):
            files = []
    if all(file.suffix == ".pt" for file in files) and deepspeed_folders.is_tag(folder):
        return _of_deepspeed(folder)
    if files and all(map(deepspeed_folders.is_bookkeeping, files)) and deepspeed_folders.is_root(folder):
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


def _with_the_rest(root: Path, weights: CheckpointFiles, folder: Path | None = None) -> CheckpointFiles:
    """`folder` is that of the weights, if they do not lie directly in `root`."""
    folder = folder or root
    has_model = any(MODEL_FILE.fullmatch(file.name) for file in weights.files)
    companions, others, passed_over = [], [], []
    for file in sorted(set(_files_below(root)).difference(weights.files, [weights.index_file])):
        if file.suffix == ".distcp":
            _require_metadata_beside(file)
        elif file.name == megatron_folders.COMMON_STATE and megatron_folders.is_torch_dist(file.parent):
            _require_metadata_beside(file)  # with which it is read
        elif _is_rank_metadata(file) and not file.with_name(DCP_METADATA).is_file():
            _require_metadata_beside(file)
            others += [file] if file.name == FIRST_RANK_METADATA else []  # with which the others are read
        elif _INCIDENTAL.fullmatch(file.name):
            passed_over.append(file)
        elif not _names_the_format(file):
            _require_file(file)
            is_second_copy = has_model and MODEL_FILE.fullmatch(file.name)
            is_beside_weights = file.parent == folder or (weights.is_per_rank and file.is_relative_to(folder))
            if is_beside_weights and is_meant_for_torch(file) and not is_second_copy:
                companions.append(file)
            else:
                others.append(file)
    return weights._replace(companions=companions, others=others, passed_over=passed_over)


def _names_the_format(file: Path) -> bool:
    return file.name == "metadata.json" and megatron_folders.is_torch_dist(file.parent)


def holds_other_tensors(file: Path) -> bool:
    """Raw data has no signature, so any file that is not text may."""
    start = start_of(file, 1 << 16)
    if _OTHER_TENSOR_SUFFIX.search(file.name) or start.startswith((b"\x93NUMPY", b"GGUF", b"\x89HDF")):
        return True
    return not _NO_STATE.fullmatch(file.name) and not _is_text(start)


def _is_text(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return not re.search(rb"[\x00-\x06\x0e-\x1a]", start)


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


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise RecordError(f"{path} is not a file. If it is a link, copy what it points to.")


def indexed_by(index: Path, document: Any) -> CheckpointFiles:
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise RecordError(f"the index {index} has no weight_map from names to files. Save the checkpoint again.")
    for name in sorted(set(places.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise RecordError(f"the index {index} points outside its folder, to {name!r}. Save the checkpoint again.")
        if not (index.parent / name).is_file():
            raise RecordError(f"the index {index} lists the shard {name}, which is missing. Copy all the shards.")
    return CheckpointFiles([index.parent / name for name in sorted(set(places.values()))], places, index)


def _require_all_shards(files: Sequence[Path]) -> None:
    for file in files:
        _require_file(file)
    if files and (first := _SHARD.fullmatch(files[0].name)):
        family = [found for file in files if (found := _SHARD.fullmatch(file.name)) and found[3] == first[3]]
        if RANK_PIECES.fullmatch(files[0].name):  # each rank has a file of the same number
            family = list({found[2]: found for found in family}.values())
        if len(family) < int(first[3]):
            raise RecordError(f"{files[0].parent} has {len(family)} of its {int(first[3])} shards. Copy all of them.")
