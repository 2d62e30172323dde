"""What a launch hands to the trainer's process."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from accuracy_kit.profile.settings import Profile


class Join(BaseModel):
    """This process's place in a launch that torchrun made."""

    rank: int
    local_rank: int
    local_ranks: int
    data_digest: str


class Job(BaseModel):
    profile: Profile
    out: Path
    data: Path
    resume: Path | None
    import_paths: list[Path]
    """Where `module:attribute` names are looked for, after the installed packages."""
    device: Literal["cpu", "cuda"]
    inject: str | None
    join: Join | None = None
