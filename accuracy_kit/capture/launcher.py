"""What a training process knows of the `accuracy-kit run` that launched it, if one did."""

import contextlib
import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from accuracy_kit.errors import AccuracyKitError, CapabilityError
from accuracy_kit.launch import departures
from accuracy_kit.launch.protocol import (
    OUT_VARIABLE,
    PROFILE_VARIABLE,
    all_stopped,
    mark_path,
    refusal_path,
    stopped_path,
)
from accuracy_kit.records import parts

_STOPPING = 30.0


def out() -> Path | None:
    """The run's folder. The launcher merges its parts."""
    return Path(os.environ[OUT_VARIABLE]) if os.environ.get(OUT_VARIABLE) else None


@cache
def profile() -> dict[str, Any]:
    """The command's profile, or nothing."""
    return json.loads(os.environ.get(PROFILE_VARIABLE, "{}"))


def place_in_launch() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def refuse(error: AccuracyKitError) -> NoReturn:
    """Tell the launcher too, in case the script swallows the exception."""
    if folder := out():
        refusal_path(folder).write_text(str(error))
    raise error


def refuse_norm(reason: str) -> NoReturn:
    refuse(CapabilityError(reason))


def mark_stopped(rank: int) -> None:
    if folder := out():
        stopped_path(folder, rank).touch()


def stop_together(rank: int) -> None:
    """For workers that are all killed as soon as one of them stops. Each leaves its record whole before any does."""
    departures.rest()
    mark_stopped(rank)
    deadline, folder = time.monotonic() + _STOPPING, out()
    while folder and not all_stopped(folder, place_in_launch()[1]) and time.monotonic() < deadline:
        time.sleep(0.05)


def mark_training() -> None:
    """The launcher minds the failure of a process that trained, even if its parent does not."""
    if folder := out():
        mark_path(folder, "training").write_text(str(place_in_launch()[0]))
        _saving_mark(folder).unlink(missing_ok=True)  # what it saved before training was no result


def has_training_begun() -> bool:
    return bool((folder := out()) and parts.ranks_present(folder))


def mark_saving() -> None:
    if folder := out():
        with contextlib.suppress(OSError):
            _saving_mark(folder).touch()


def _saving_mark(folder: Path) -> Path:
    return folder / parts.FOLDER / f"{parts.SAVED_ELSEWHERE}{os.uname().nodename}-{os.getpid()}"


def mark_failed() -> None:
    if folder := out():
        mark_path(folder, "failed").touch()


def mark_broken(reason: str) -> None:
    """On a full disk the file may stay empty, or not be made. The unfinished part then tells."""
    if folder := out():
        with contextlib.suppress(OSError):
            mark_path(folder, "broken").write_text(reason, errors="backslashreplace")


def wants_exact_norm() -> bool:
    return profile().get("components", {}).get("norm") == "exact"


def demands_reproducible_norm() -> bool:
    return bool(profile().get("accuracy_mode")) or wants_exact_norm()


def refuse_float_norm(deed: str) -> None:
    """Refuse it if the profile demands a reproducible norm."""
    if wants_exact_norm():
        problem = 'which components.norm = "exact" cannot make reproducible. Use accuracy_kit.clip_grad_norm_ there'
    elif profile().get("accuracy_mode"):
        problem = (
            "and accuracy mode demands a reproducible norm. Use accuracy_kit.clip_grad_norm_ in its place, set "
            'components.norm = "exact" if it is torch\'s function, or set accuracy_mode = false'
        )
    else:
        return
    refuse_norm(f"{deed}, {problem}.")
