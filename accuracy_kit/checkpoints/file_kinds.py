"""Tell what a file of a checkpoint holds, by its name and its first bytes."""

import codecs
import re
import zipfile
from pathlib import Path

from accuracy_kit.text import start_of

LFS_POINTER = b"version https:"
RANK_PIECES = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
"""What torch's HuggingFaceStorageWriter calls the files of one rank."""
TRAINING_ARGUMENTS, TRAINER_STATE = "training_args.bin", "trainer_state.json"
ABOVE = "../"
"""It starts the name of a file that lies in a framework's root, outside the save that the root points to."""
TORCH_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
MODEL_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(bin|safetensors)")

_OTHER_TENSOR_SUFFIX = re.compile(
    r"\.(bin|np[yz]|pkl|pickle|joblib|gguf|ggml|onnx|onnx_data|data|h5|hdf5|keras|msgpack|pb|tflite|ot|pt2|pte|nemo"
    r"|mlmodel|engine|pdparams|pdopt|data-\d+-of-\d+|(pt|pth|ckpt|bin|safetensors)\.(gz|xz|bz2|zst|zip|tar))$"
)
_NO_STATE = re.compile(
    r".*\.(log|out|err|txt|md|csv|jsonl?|ya?ml|html|pdf|png|jpe?g|gif|mp4|wandb)"
    r"|events\.out\.tfevents\..*|records\.parquet"
    r"|(tokenizer|spiece|spm|sentencepiece).*\.model(\.v\d+)?|.*\.spm"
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


def starts_with_array(file: Path) -> bool:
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


def is_meant_for_torch(file: Path) -> bool:
    """Its name counts too, or a file whose saving failed would pass as absent. But raw data is named .bin as well."""
    if file.suffix in TORCH_SUFFIXES or is_safetensors(file) or is_torch_save(file):
        return True
    start = start_of(file)
    return file.suffix == ".bin" and (len(start) < 16 or start.startswith((b"PK", LFS_POINTER)))


def is_torch_save(file: Path) -> bool:
    start = start_of(file)
    if not start.startswith(b"PK"):
        return start[:1] == b"\x80" and start[1:2] in b"\x02\x03\x04\x05"
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        with file.open("rb") as stream:
            return b"/data.pkl" in stream.read(512)  # cut short, which its reader will say


def holds_other_tensors(file: Path) -> bool:
    """Raw data has no signature, so any file that is not text may."""
    start = start_of(file, 1 << 16)
    if _OTHER_TENSOR_SUFFIX.search(file.name) or start.startswith((b"\x93NUMPY", b"GGUF", b"\x89HDF")):
        return True
    if _NO_STATE.fullmatch(file.name):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return True
    return bool(re.search(rb"[\x00-\x06\x0e-\x1a]", start))
