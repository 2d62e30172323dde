"""Find baselines. They are kept as PROFILE/ENVIRONMENT.parquet."""

import re
from pathlib import Path

from accuracy_kit import resources
from accuracy_kit.compare import gates
from accuracy_kit.errors import IncomparableError, RecordError
from accuracy_kit.records import store
from accuracy_kit.records.schema import FORMS, Record


def relative_path(run: Record) -> Path:
    name, environment = run.metadata.name, str(run.metadata.environment.get("key", ""))
    if not name:
        raise RecordError(f"{run.path} is {FORMS[run.metadata.form]}, which names no baseline. Name one with --name.")
    for part in (name, environment):
        if not re.fullmatch(r"\w[\w.+ -]*", part):
            raise RecordError(
                f"{run.path} would have its baseline under {part!r}, which is not a plain file name. "
                "Name the profile with letters, digits, dots, dashes and underscores."
            )
    return Path(name, f"{environment}.parquet")


def locate(run: Record, folder: Path) -> Path | None:
    paths = (root / relative_path(run) for root in (folder, resources.BASELINES))
    return next((path for path in paths if path.exists() or path.is_symlink()), None)


def baseline_of(run: Record, folder: Path) -> Record:
    """That of its environment or, under a name that the user gave, another tool's record."""
    if run.metadata.form != "log":
        gates.require_whole(run)
    foreign = [path for path in available(folder) if path.parent.name == run.metadata.name and path.stem in FORMS]
    path = locate(run, folder) or (foreign[0] if len(foreign) == 1 and run.is_named_by_user else None)
    if path is None:
        wanted = relative_path(run)
        others = [path.stem for path in available(folder) if path.parent.name == run.metadata.name]
        blessed = run.path.parent if run.path.name == store.FILE_NAME else f"{run.path} --name {run.metadata.name}"
        note = f" Its baselines are for other environments: {', '.join(others)}." if others else ""
        note += " `accuracy-kit explain` holds the run against the nearest." if others else ""
        raise IncomparableError(
            f"{run.metadata.name} has no baseline for the environment {wanted.stem}: {folder / wanted} does not "
            f'exist.{note} If this run is right, make it one: accuracy-kit bless {blessed} --reason "..."'
        )
    return store.read(path)


def nearest_baseline(run: Record, folder: Path) -> Record:
    """Failing its own, that of the most similar environment: a changed environment is one thing to explain."""
    others = [path for path in available(folder) if path.parent.name == run.metadata.name and path.stem not in FORMS]
    if locate(run, folder) or not others:
        return baseline_of(run, folder)
    ours = gates.circumstances(run.metadata)
    return max(
        map(store.read, others),
        key=lambda other: sum(ours.get(key) == value for key, value in gates.circumstances(other.metadata).items()),
    )


def available(folder: Path) -> list[Path]:
    """Those in `folder` hide bundled ones of the same name."""
    found = {
        path.relative_to(root): path for root in (resources.BASELINES, folder) for path in root.glob("*/*.parquet")
    }
    return [found[name] for name in sorted(found)]
