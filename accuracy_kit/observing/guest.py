"""What each Python process of a launched command does as it starts. It loads torch only if the script does."""

import importlib
import json
import os
import sys
from types import ModuleType

from accuracy_kit import patching
from accuracy_kit.launch import departures, protocol, ray_jobs, seeds, signals


def arrive() -> None:
    if protocol.PROFILE_VARIABLE not in os.environ:
        departures.follow_workers()
        patching.once_imported("torch", _start_watching)
        return
    profile = json.loads(os.environ[protocol.PROFILE_VARIABLE])
    if profile["deterministic"]:
        seeds.seed_generators(profile["seed"])
    departures.follow_workers()
    ray_jobs.follow_drivers()
    patching.once_imported("torch", _start_observing)


def _start_watching(torch: ModuleType) -> None:
    try:
        importlib.import_module("accuracy_kit.observing.watching").start()
    except Exception as error:
        signals.tell(f"accuracy-kit cannot watch in {sys.executable}: {error!r}. The job goes on without it.")


def _start_observing(torch: ModuleType) -> None:
    observer = "parity.watcher" if protocol.TAP_VARIABLE in os.environ else "observing.automatic"
    try:
        importlib.import_module(f"accuracy_kit.{observer}").start()
    except ImportError as error:
        sys.exit(f"accuracy-kit cannot record in {sys.executable}: {error}. Install it in that environment too.")
