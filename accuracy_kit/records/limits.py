"""The largest inputs that are accepted. They lie far above real use, and beyond them the refusal is quick."""

from pathlib import Path

from accuracy_kit.errors import RecordError

RANKS = 4096
STEPS = 10**9
ROWS = 10**9
PROFILE_BYTES = 1 << 20
JSON_BYTES = 1 << 28
ZIPPED_BYTES = 1 << 30
NPZ_BYTES = 1 << 35
LINE_CHARACTERS = 1 << 26
NESTING = 100
CHECKPOINT_ENTRIES = 10**6
DIMENSIONS = 16


def require_size(path: Path, limit: int, what: str) -> None:
    if (size := path.stat().st_size) > limit:
        raise RecordError(f"{path} has {size:,} bytes, and the limit for {what} is {limit:,}. Check that it is one.")
