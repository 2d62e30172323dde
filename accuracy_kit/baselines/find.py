"""Find baselines. They are kept as PROFILE/ENVIRONMENT.parquet."""

import re
from contextlib import suppress
from pathlib import Path

from accuracy_kit.compare import preconditions
from accuracy_kit.errors import MissingBaselineError, RecordError
from accuracy_kit.profile import files
from accuracy_kit.readers.runs import stored
from accuracy_kit.records import store
from accuracy_kit.records.schema import Record

DEFAULT_FOLDER = Path("baselines")


def relative_path(run: Record) -> Path:
    name, environment = run.metadata.name, str(run.metadata.environment.get("key", ""))
    if not name:
        raise RecordError(f"{run.path} is {run.metadata.description}, which names no baseline. Name one with --name.")
    for part in (name, environment):
        if not re.fullmatch(r"\w[\w.+ -]*", part):
            raise RecordError(
                f"{run.path} would have its baseline under {part!r}, which is not a plain file name. "
                "Name the profile with letters, digits, dots, dashes and underscores."
            )
    return Path(name, f"{environment}.parquet")


def locate(run: Record, folder: Path) -> Path | None:
    paths = (root / relative_path(run) for root in (folder, files.BASELINES))
    return next((path for path in paths if path.exists() or path.is_symlink()), None)


def baseline_of(run: Record, folder: Path, steps: int | None = None) -> Record:
    """That of its environment or, under a name that the user gave, another tool's record."""
    if run.knows_its_steps:
        preconditions.require_whole(run, steps)
    path = locate(run, folder)
    if path is None and run.is_named_by_user:
        foreign = [other for other in of_name(run.metadata.name, folder) if not _is_training(other)]
        path = foreign[0] if len(foreign) == 1 else None
    if path is None:
        wanted = relative_path(run)
        others = [path.stem for path in of_name(run.metadata.name, folder)]
        blessed = run.path.parent if run.path.name == store.FILE_NAME else f"{run.path} --name {run.metadata.name}"
        note = ""
        if others:
            note = f" Its baselines are for other environments: {', '.join(others)}."
            note += " `accuracy-kit explain` holds the run against the nearest"
            note += ", and so does --noise." if _calibrated(run, folder) else "."
        elif (folder / "command" / wanted.name).is_file():
            note = f" If {folder / 'command'} is this command's, rename it to {wanted.parent}."
        raise MissingBaselineError(
            f"{run.metadata.name} has no baseline for the environment {wanted.stem}: {folder / wanted} does not "
            f"exist.{note}",
            f'If this run is right, make it one: accuracy-kit bless {blessed} --reason "..."',
        )
    return stored(path)


def nearest_baseline(run: Record, folder: Path) -> Record:
    """Failing its own, that of the most similar environment: a changed environment is one thing to explain."""
    others = [] if locate(run, folder) else list(filter(_is_training, of_name(run.metadata.name, folder)))
    return _nearest(run, others) if others else baseline_of(run, folder)


def calibrated_baseline(run: Record, folder: Path) -> Record | None:
    """Its own if that has a floor. Failing any of its own, that of the most similar environment which has one."""
    own, paths = locate(run, folder), _calibrated(run, folder)
    paths = [path for path in paths if own in (None, path)]
    return _nearest(run, paths) if paths else None


def _calibrated(run: Record, folder: Path) -> list[Path]:
    found = []
    for path in of_name(run.metadata.name, folder):
        with suppress(RecordError):  # a comparison with that one will say that it is damaged
            found += [path] if store.Stream(path).metadata.reruns else []
    return found


def _nearest(run: Record, paths: list[Path]) -> Record:
    ours = preconditions.circumstances(run.metadata)

    def likeness(other: Record) -> int:
        return sum(ours.get(key) == value for key, value in preconditions.circumstances(other.metadata).items())

    return max(map(stored, paths), key=likeness)


def available(folder: Path) -> list[Path]:
    """Those in `folder` hide bundled ones of the same name."""
    found = {path.relative_to(root): path for root in (files.BASELINES, folder) for path in root.glob("*/*.parquet")}
    return [found[name] for name in sorted(found)]


def of_name(name: str, folder: Path) -> list[Path]:
    return [path for path in available(folder) if path.parent.name == name]


def _is_training(path: Path) -> bool:
    return store.Stream(path).metadata.is_run
