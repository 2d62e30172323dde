"""Find the way through the folders that Megatron saves: a root, its iterations, and the legacy format's ranks."""

import re
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError

COMMON_STATE = "common.pt"
"""Where older releases keep the part of a torch_dist checkpoint that is not sharded."""
FORMAT_FILE = "metadata.json"

_TRACKER = "latest_checkpointed_iteration.txt"
_RANK = re.compile(r"mp_rank_\d+(_\d+){0,2}")
_RANK_FILES = ("model_optim_rng.pt", "model_rng.pt")


def is_root(folder: Path) -> bool:
    return (folder / _TRACKER).is_file()


def is_bookkeeping(file: Path) -> bool:
    """Newer releases put these counters into the root and beside the ranks' folders. They are not the weights."""
    return file.name in ("train_state.pt", "latest_train_state.pt")


def latest_in(root: Path) -> tuple[Path, str]:
    """Return the folder that the root's tracker names, and why."""
    tracker = root / _TRACKER
    content = "".join(text.prefixed_lines(tracker)).strip()
    if not re.fullmatch(r"[0-9]{1,12}|release", content):
        raise RecordError(
            f"{tracker} holds {content!r:.40}, which is neither an iteration nor 'release'. "
            "Repair it, or name an iteration's folder."
        )
    folder = root / (content if content == "release" else f"iter_{int(content):07d}")
    if not folder.is_dir():
        raise RecordError(f"{tracker} names {folder.name}, which is missing. Copy it, or name an iteration's folder.")
    return folder, f"as {_TRACKER} says"


def is_torch_dist(folder: Path) -> bool:
    """Tell whether `dist_checkpointing.save` wrote the folder. Its zarr format is refused, or it would seem empty."""
    file = folder / FORMAT_FILE
    if b'"sharded_backend"' not in text.start_of(file, 256):
        return False
    settings = text.parse_json(file)
    backend = settings.get("sharded_backend") if isinstance(settings, dict) else None
    if backend != "torch_dist":
        raise RecordError(
            f"{folder} is a Megatron checkpoint in the format {backend!r:.40}, which cannot be read. "
            "Save it with --ckpt-format torch_dist."
        )
    return True


def files_of_ranks(folder: Path) -> list[Path]:
    """Return each rank's file of a legacy checkpoint, or nothing if the folder is none."""
    files = {
        rank: next((rank / name for name in _RANK_FILES if (rank / name).is_file()), None)
        for rank in sorted(folder.glob("mp_rank_*"))
        if _RANK.fullmatch(rank.name)
    }
    lacking = [rank for rank, file in files.items() if file is None]
    if lacking and len(lacking) < len(files):
        raise RecordError(f"{lacking[0]} has no {_RANK_FILES[0]}, so its saving did not finish. Save or copy it again.")
    return [file for file in files.values() if file]
