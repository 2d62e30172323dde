"""Run a profile and turn its ranks' parts into a record."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import xxhash

from accuracy_kit import checkpoints, checks
from accuracy_kit.errors import AccuracyKitError, ProfileError, TrainingError, suggest
from accuracy_kit.launch import command, folders, logs, provenance
from accuracy_kit.launch.hosts import Hosts, Place
from accuracy_kit.launch.protocol import FAULTS, determinism_variables
from accuracy_kit.launch.reference import Failure, Job, Join, OnStep, supervise
from accuracy_kit.profile import files, loading
from accuracy_kit.profile.settings import CommandProfile, Profile
from accuracy_kit.records import local_commands, merge, parts, secrets
from accuracy_kit.records.redaction import SECRET
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.workflows.audience import NOBODY, Audience

_GENERAL = re.compile(r"python[\d.]*|\w{0,3}sh|env")


@dataclass(frozen=True)
class Request:
    profile: str | None
    """A name or a path. Without one, the overrides give a `command`."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    inject: str | None = None
    place: Place | None = None
    """Set if this is one of several launchers that make the run."""


def prepare(request: Request) -> "Launch | CommandLaunch":
    """Check a request before anything is written to the disk."""
    if request.inject is not None and request.inject not in FAULTS:
        raise ProfileError(f"--inject {request.inject}: there is no such fault. {suggest(request.inject, FAULTS)}")
    file = None if request.profile is None else files.find(request.profile)
    overrides = request.overrides if file is None else _with_torchrun_ranks(request.overrides)
    profile = loading.load(file, overrides)
    checks.require_known(profile.allow_findings)
    if file is None or isinstance(profile, CommandProfile):
        return (HostLaunch if request.place else CommandLaunch)(request, file, profile)
    if request.place:
        raise ProfileError(
            f"--nodes applies to a command, and {request.profile} is a profile of the reference training, which joins "
            f"torchrun's launch. Run `torchrun --nnodes {request.place.nodes} ... -m accuracy_kit run "
            f"{request.profile} --out {request.place.out}` on each host."
        )
    return Launch(request, file, profile)


def _provenance(file: Path | None) -> dict[str, Any]:
    is_local = file is not None and file.resolve().is_relative_to(Path.cwd())
    return provenance.describe() | ({"profile_file": os.path.relpath(file.resolve())} if file and is_local else {})


def _record(out: Path, existed: bool, failure: Failure | None, checkpoint: str | None = None) -> Record:
    if failure and failure.refused and not parts.ranks_present(out):
        (folders.empty if existed else shutil.rmtree)(out)
        raise TrainingError(failure.message, output=failure.output)
    return _merged(out, failure, checkpoint)


def _merged(out: Path, failure: Failure | None, checkpoint: str | None) -> Record:
    ending = None
    if checkpoint and not failure:
        started = (out / local_commands.FILE_NAME).stat().st_ctime  # by the same clock as the checkpoint's time
        try:
            ending = checkpoints.saved_since(Path(checkpoint), started).as_end_of
        except AccuracyKitError as error:
            failure = Failure(str(error), refused=True)
    record = merge.finish(out, failure.message if failure else None, ending, judge=checks.Panel)
    if not record.metadata.finished:
        where = "" if failure and failure.refused else f" All output is in {out / 'logs'}."
        raise TrainingError(
            f"{record.metadata.failure}\n{out} is unfinished, with {record.metadata.steps} whole steps.{where}",
            output=failure.output if failure else "",
        )
    return record


def name_of(words: Sequence[str]) -> str:
    """After the script, module or program. A word may be a URL or a shell's whole line, and the name is shared."""
    for word, shared in zip(words, secrets.without_secrets(words), strict=True):
        pieces = Path(word).name.split()
        if word.endswith(".py") and not shared.endswith(SECRET):
            for kept in (pieces, pieces[-1:]):
                if secrets.without_secrets(pieces)[-len(kept) :] == kept:
                    return re.sub(r"\W", "_", Path(word).stem if kept is pieces else Path(kept[0]).stem)
    plain = secrets.without_secrets(words)
    modules = [word for option, word in itertools.pairwise(plain) if option in ("-m", "--module")]
    scripts = [Path(word).stem for word in plain if word.endswith(".sh")]
    programs = [word for word in plain[:1] if not _GENERAL.fullmatch(word)]
    names = (name for name in (*modules[::-1], *scripts, *programs) if re.fullmatch(r"\w[\w.-]*", name))
    return re.sub(r"\W", "_", next(names, "command"))


class CommandLaunch:
    """The user's own training."""

    is_main = True

    def __init__(self, request: Request, file: Path | None, profile: CommandProfile) -> None:
        if request.inject or request.device != "cpu":
            flag = "--inject" if request.inject else "--device"
            raise ProfileError(f"{flag} applies to the reference training, and a command decides for itself. Drop it.")
        self._out, self._place, self._file, self.profile = request.out, request.place, file, profile
        self.label = self.name = file.stem if file else name_of(profile.command)

    def run(self, on_step: OnStep, audience: Audience = NOBODY) -> Record:
        existed = self._out is not None and self._out.exists()
        out = folders.claim(self._out, self.name)
        self._write_plan(out, self._plan())
        with audience.shown(logs.path_of(out, 0), self.profile.command):
            with audience.told_of_findings(out):
                failure = command.supervise_command(self.profile, out, on_step)
            return _record(out, existed, failure, self.profile.checkpoint)

    def _plan(self) -> Metadata:
        facts = _provenance(self._file) | determinism_variables(self.profile.deterministic)
        return Metadata(name=self.name, profile=self.profile.model_dump(), provenance=facts)

    def _write_plan(self, out: Path, plan: Metadata) -> None:
        local_commands.write(out, self.profile.model_dump())
        parts.write_plan(out, plan)


class HostLaunch(CommandLaunch):
    """The user's own training, from a launcher on each host. All `join`; then node 0 runs, and the others follow."""

    hosts: Hosts

    def join(self) -> None:
        place, plan = self._place, self._plan()
        assert place

        def fill_folder() -> None:
            folders.fill(place.out)
            self._write_plan(place.out, plan)

        self.hosts = Hosts(place, self.profile)
        self.hosts.join(plan, fill_folder)
        self.is_main, self.label = self.hosts.node == 0, f"{self.name}, as node {self.hosts.node} of {place.nodes}"
        if self.is_main:
            parts.write_plan(place.out, replace(plan, provenance=plan.provenance | {"hosts": self.hosts.names}))

    def run(self, on_step: OnStep, audience: Audience = NOBODY) -> Record:
        out = self.hosts.place.out
        with audience.shown(logs.path_of(out, 0), self.profile.command):
            with audience.told_of_findings(out):
                failure = self.hosts.run(on_step) or command.complaint(out) or command.shortfall(self.profile, out)
            # Even a refused run keeps its folder, since the other nodes read the reason there.
            return _merged(out, failure, self.profile.checkpoint)

    def follow(self, audience: Audience = NOBODY) -> int:
        with audience.shown(logs.path_of(self.hosts.place.out, self.hosts.node), self.profile.command):
            failure = self.hosts.run(lambda step, loss: None)
        if failure:
            raise TrainingError(failure.message, output=failure.output)
        return self.hosts.verdict()


class Launch:
    """The reference training."""

    def __init__(self, request: Request, file: Path, profile: Profile) -> None:
        self._request, self._file, self.profile, self.name = request, file, profile, file.stem
        self.label = f"{self.name} on {profile.parallel.ranks} rank{'s' * (profile.parallel.ranks > 1)}"
        self._data = self._path("data.path", profile.data.path) or files.PASSAGE
        self._data_digest = _digest_data(self._data, profile)
        self._join = None
        if under_torchrun():
            rank, local_rank = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK"))
            self._join = Join(rank=rank, local_rank=local_rank, data_digest=self._data_digest)
        self.is_main = self._join is None or self._join.rank == 0
        """Under torchrun, rank 0's launcher alone keeps the record."""

    def run(self, on_step: OnStep, audience: Audience = NOBODY) -> Record | None:
        request = self._request
        if not self.is_main:
            if failure := supervise(self._job(Path()), on_step):
                raise TrainingError(failure.message, output=failure.output)
            return None
        existed = request.out is not None and request.out.exists()
        out = folders.claim(request.out, self.name)
        plan = Metadata(
            name=self.name,
            ranks=self.profile.parallel.ranks,
            injected=request.inject,
            profile=self.profile.model_dump(),
            provenance=_provenance(self._file) | {"data": self._data_digest},
        )
        parts.write_plan(out, plan)
        with audience.shown(out / "logs" / "rank-0.log"):
            with audience.told_of_findings(out):
                failure = supervise(self._job(out), on_step)
            return _record(out, existed, failure)

    def _job(self, out: Path) -> Job:
        resume = self._path("resume", self.profile.resume)
        return Job(
            profile=self.profile,
            out=out.resolve(),
            data=self._data,
            resume=resume / "checkpoint" if resume and (resume / "checkpoint").is_dir() else resume,
            import_paths=[Path.cwd(), self._file.resolve().parent],
            device=self._request.device,
            inject=self._request.inject,
            join=self._join,
        )

    def _path(self, key: str, value: str | None) -> Path | None:
        """A path in a profile starts at the profile's folder, and one on the command line at the working folder."""
        start = Path() if key in self._request.overrides else self._file.parent
        try:
            return None if value is None else (start / Path(value).expanduser()).resolve()
        except (RuntimeError, ValueError) as error:
            raise ProfileError(f"{key} = {value!r} is not a usable path: {error}. Correct it.") from None


def _digest_data(path: Path, profile: Profile) -> str:
    if not path.is_file():
        raise ProfileError(f"data.path = {profile.data.path!r}: {path} is not a file. Give a text file's path.")
    if (size := path.stat().st_size) < profile.data.sequence_length:
        raise ProfileError(
            f"{path} has {size} bytes, fewer than data.sequence_length = {profile.data.sequence_length}. "
            "Give a longer text as data.path, or shorten the sequences."
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _with_torchrun_ranks(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    if not under_torchrun():
        return overrides
    started = int(os.environ["WORLD_SIZE"])
    if overrides.get("parallel.ranks", started) != started:
        raise ProfileError(
            f"parallel.ranks = {overrides['parallel.ranks']}, but torchrun started {started} ranks. "
            "Drop the setting, or change torchrun's --nproc-per-node."
        )
    return {**overrides, "parallel.ranks": started}
