"""Read what dashboards keep or export of single metrics: MLflow's files, and TensorBoard's JSON."""

import itertools
import re
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.entries import NUMBER, Entry, log_record, writer_of
from accuracy_kit.logs.model import Writer
from accuracy_kit.records.schema import Record

# A time, a value and a step, and in later releases the name and digest of a data set.
_MLFLOW_LINE = re.compile(rf"\d{{10,13}}\s+({NUMBER.pattern})\s+(\d+)(?: \S+ \S+)?", re.IGNORECASE | re.ASCII)


def label_of(path: Path) -> str:
    """A file's name may have been changed, so it counts only if it plainly names a metric."""
    tag = re.sub(r".*-tag-|\.(json|csv)$", "", path.name)
    return tag if metric_names.common_metric(tag) else metric_names.UNNAMED


def read_json_export(path: Path) -> Record | None:
    if not text.starts_json(path, r'\[\s*\[\s*[^\s,]+,\s*"?\d+"?,\s*[^\s,]+\s*\]'):
        return None
    entries, label = [], label_of(path)
    for number, point in enumerate(text.parse_json(path, "["), 1):
        if not isinstance(point, list) or len(point) != 3:
            raise RecordError(f"{path}, entry {number}: {point!r:.60} is not [time, step, value]. Export it again.")
        entries.append(Entry(f"{path}, entry {number}", str(point[1]), {label: str(point[2])}))
    writer = Writer(is_dashboard=True)
    return log_record(path, entries, writer, form="tensorboard-export", description="an export of TensorBoard")


def read_mlflow_file(path: Path) -> Record | None:
    return _mlflow_record(path, {label_of(path): path}) if _is_mlflow(path) else None


def read_mlflow_folder(path: Path) -> Record | None:
    """Read a run's folder, or the folder `metrics` in it, where a name with slashes makes subfolders."""
    root = path / "metrics" if (path / "metrics").is_dir() else path
    if root.resolve().name != "metrics" and not any(map(_is_mlflow, root.iterdir())):
        return None
    files = {str(file.relative_to(root)): file for file in sorted(root.rglob("[!.]*")) if file.is_file()}
    return _mlflow_record(path, files) if any(map(_is_mlflow, files.values())) else None


def _is_mlflow(file: Path) -> bool:
    return any(_MLFLOW_LINE.fullmatch(line.strip()) for line in itertools.islice(text.lines(file), 5))


def _mlflow_record(path: Path, files: dict[str, Path]) -> Record:
    entries = []
    for label, file in files.items():
        own: list[Entry] = []
        for number, line in enumerate(text.lines(file), 1):
            if found := _MLFLOW_LINE.fullmatch(line.strip(" \t\n\xa0")):
                own.append(Entry(f"{file}, line {number}", found[2], {label: found[1]}))
            elif re.search(r"\d" if own else r"\d{10}", line):
                raise RecordError(f"{file}, line {number}: {line!a:.80} is not a time, a value and a step. Repair it.")
        if not own:
            raise RecordError(f"{file} is not a metric of MLflow. Move it out of {path}, or name one file.")
        # Without a step, MLflow writes 0.
        has_steps = len(own) == 1 or any(entry.step != "0" for entry in own)
        entries += own if has_steps else [entry._replace(step=None) for entry in own]
    notes = [f"of the folder {path}, only the metrics are read"] * path.is_dir()
    return log_record(
        path, entries, writer_of(entries, True), form="mlflow", description="MLflow's metrics", notes=notes
    )
