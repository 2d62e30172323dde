"""Start a job as its guest. It keeps this process's terminal, files and group, and lives on if this one is killed."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import xxhash

from accuracy_kit import __version__, checks
from accuracy_kit.errors import AccuracyKitError, ProfileError, RecordError, TrainingError, suggest
from accuracy_kit.launch import injection, signals
from accuracy_kit.records import redaction, secrets
from accuracy_kit.records.atomic import remove_leftovers, replacing
from accuracy_kit.watch import incidents
from accuracy_kit.watch.disk import say
from accuracy_kit.watch.judging import Judge
from accuracy_kit.watch.plan import OWN_CODES, STOPPED, Folder, Plan
from accuracy_kit.watch.report import Job
from accuracy_kit.workflows.run import name_of

INCIDENT_VARIABLE = "ACCURACY_KIT_INCIDENT"
_POLL, _LOOK, _DRAWN_EVERY = 0.05, 0.5, 15.0
_GRACE, _LAST_DUTIES, _FOR_A_HOOK = 10.0, 120.0, 60.0
_ANNOUNCED = "announced"


def codes_in(given: Sequence[str], flag: str) -> list[str]:
    known = list(dict.fromkeys([*OWN_CODES, *checks.codes_of_one_run()]))
    codes = [code.strip() for word in given for code in word.split(",")]
    for code in codes:
        if code not in known:
            raise ProfileError(f"{flag} {code}: there is no such code. {suggest(code, known)}")
    return codes


def folder_for(out: Path | None, command: Sequence[str]) -> Folder:
    """By default the same command gets the same folder, so that a restart carries on."""
    tag = xxhash.xxh3_64_hexdigest(json.dumps(secrets.without_secrets(command)).encode())[:4]
    folder = Folder(out or Path("runs", f"{name_of(command)}-watch-{tag}"))
    with contextlib.suppress(PermissionError, FileNotFoundError):
        # Another host's launcher may be filling it, and writes the mark first.
        if folder.path.is_file() or (_holds_files(folder) and not _is_marked(folder)):
            raise RecordError(
                f"--out {folder.path} exists, and is neither empty nor a folder of `watch`. Give a new one."
            )
    return folder


def _holds_files(folder: Folder) -> bool:
    """A full disk may have let a launch make its folders, and nothing else."""
    own = (folder.incidents, folder.history, folder.checks)
    return folder.path.is_dir() and any(
        any(names for _, _, names in os.walk(item))
        if item in own and item.is_dir()
        else not item.name.startswith(f".{folder.mark.name}.")
        for item in folder.path.iterdir()
    )


def _is_marked(folder: Folder) -> bool:
    return folder.mark.is_file() and folder.mark.read_bytes().startswith(b'{"accuracy_kit": ')


class Vigil:
    def __init__(
        self, folder: Folder, recheck_every: int, on_incident: str | None, stop_on: list[str], allowed: list[str]
    ) -> None:
        self._folder, self._on_incident = folder, on_incident
        self._plan = Plan(str(folder.path.absolute()), uuid.uuid4().hex[:12], recheck_every, stop_on)
        self._judge = Judge(folder, allowed)
        self._hooks: list[subprocess.Popen[bytes]] = []
        self._is_over, self._stopped_at = threading.Event(), 0.0
        self._complaints: set[str] = set()

    def run(self, command: Sequence[str]) -> int:
        """The job's status, which is negative if a signal ended it."""
        self._patiently(self._prepare)
        # The duties have a thread of their own, since a disk can hang, and signals must still be passed on.
        duties = threading.Thread(target=self._attend, daemon=True)
        with signals.held_back() as inbox:
            witness = signals.Guardian(["true"], is_apart=False)
            try:
                job = _start(command, os.environ | injection.variables() | self._plan.as_variable())
                duties.start()
                status = self._await(job, inbox, witness)
            finally:
                witness.dismiss()
                inbox.stops.clear()
        self._is_over.set()
        with contextlib.suppress(KeyboardInterrupt):
            duties.join(_LAST_DUTIES)
        return STOPPED if self._stopped_at else status

    def _mark(self) -> None:
        folder = self._folder
        folder.path.mkdir(parents=True, exist_ok=True)
        with replacing(folder.mark) as file:
            file.write(json.dumps({"accuracy_kit": __version__}).encode())
        (folder.path / ".gitignore").write_text("*\n")  # incidents hold the training's data

    def _prepare(self) -> None:
        folder = self._folder
        self._mark()
        for stale in folder.path.glob("stopped-*"):
            stale.unlink(missing_ok=True)
        shutil.rmtree(folder.checks, ignore_errors=True)
        remove_leftovers(folder.history)

    def _await(self, job: subprocess.Popen[bytes], inbox: signals.Inbox, witness: signals.Guardian) -> int:
        ended = 0
        while (status := job.poll()) is None:
            for number in inbox.take():
                if not witness.also_got(number):  # or it went to the whole group, as Ctrl-C does
                    job.send_signal(number)
            witness.listen()
            # The ranks have left by themselves, and what is still there is a shell's next command or a stuck peer.
            if self._stopped_at and time.monotonic() > self._stopped_at + _GRACE * ended:
                _signal_all(job, signal.SIGKILL if ended else signal.SIGTERM)
                ended += 1
            time.sleep(_POLL)
        return status

    def _attend(self) -> None:
        drawn_at = time.monotonic()
        while not self._is_over.wait(_LOOK):
            self._look()
            if time.monotonic() > drawn_at + _DRAWN_EVERY:
                drawn_at = time.monotonic()
                self._patiently(self._draw)
        self._look()
        self._patiently(self._draw)
        for hook in self._hooks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hook.wait(_FOR_A_HOOK)

    def _look(self) -> None:
        for duty in (self._announce, self._judge_stretches, self._announce):
            self._patiently(duty)

    def _draw(self) -> None:
        if not self._folder.mark.exists():  # the disk was full at first
            self._mark()
        Job(self._folder.path, has_ended=self._is_over.is_set()).write_page(self._folder.page)

    def _patiently(self, duty: Callable[[], None]) -> None:
        try:
            duty()
        except Exception as error:
            cause = (
                f"{error.filename or self._folder.path}: {error.strerror}"
                if isinstance(error, OSError)
                else repr(error)
            )
            cause = str(error).rstrip(".") if isinstance(error, AccuracyKitError) else cause
            if type(error).__name__ not in self._complaints:
                self._complaints.add(type(error).__name__)
                say(f"{cause}. The job goes on")

    def _judge_stretches(self) -> None:
        for place in self._judge.ready():
            self._patiently(lambda place=place: self._tell_findings(place))  # type: ignore[misc]

    def _tell_findings(self, stretch: Path) -> None:
        for incident in self._judge.findings(stretch):
            incident.launch = self._plan.launch
            if incident.code in self._plan.stop_on and not self._is_over.is_set():
                self._folder.stop_mark(self._plan.launch).touch()
            place = None
            try:
                place = incidents.write(self._folder, incident)
            finally:
                signals.tell(incident.as_text(place))

    def _announce(self) -> None:
        if not self._stopped_at and self._folder.stop_mark(self._plan.launch).exists():
            self._stopped_at = time.monotonic()
            say("the job was stopped, as --stop-on asks")
        self._hooks = [hook for hook in self._hooks if hook.poll() is None]
        for place in incidents.places(self._folder) if self._on_incident else ():
            incident = None if (place / _ANNOUNCED).exists() else incidents.read(place)
            if incident and incident.launch.startswith(self._plan.launch):
                (place / _ANNOUNCED).touch()
                self._call_hook(place, incident)

    def _call_hook(self, place: Path, incident: incidents.Incident) -> None:
        """Nothing of the incident goes into the command's own text."""
        file = (place / incidents.FILE_NAME).absolute()
        facts = {
            INCIDENT_VARIABLE: str(file),
            "ACCURACY_KIT_CODE": incident.code,
            "ACCURACY_KIT_STEP": str(incident.step),
        }
        with file.open("rb") as stdin:
            command = ["/bin/sh", "-c", str(self._on_incident), "on-incident", str(file)]
            self._hooks.append(subprocess.Popen(command, stdin=stdin, stdout=2, env=os.environ | facts))


def _start(command: Sequence[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, close_fds=False)  # MPI and make hand files down
    except (OSError, ValueError) as error:
        program, cause = redaction.redacted(command[0]), getattr(error, "strerror", error)
        raise TrainingError(f"cannot start {program!r}: {cause}. Check the command.") from None


def _signal_all(job: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(job.pid)
        for process in (leader, *leader.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def end_like(status: int) -> int:
    """A shell or a scheduler is to see the very signal that ended the job."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
