"""accuracy-kit run and audit, for several profiles: one table and one exit status."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from accuracy_kit.cli import output
from accuracy_kit.cli.exits import reason_for, stop_signals
from accuracy_kit.errors import AccuracyKitError, ProfileError, RecordError, listed
from accuracy_kit.launch import folders
from accuracy_kit.profile import files
from accuracy_kit.records.atomic import replacing
from accuracy_kit.reports import suite as reports
from accuracy_kit.reports.layout import inert
from accuracy_kit.reports.suite import Entry, Suite
from accuracy_kit.text import start_of

if TYPE_CHECKING:
    from accuracy_kit.workflows.run import Request


class ReportFiles(NamedTuple):
    junit: Path | None
    summary: Path | None

    def write(self, suite: Suite) -> None:
        if self.junit:
            _write("--junit", self.junit, reports.as_junit(suite), reports.JUNIT_START)
        if self.summary:
            _write("--summary", self.summary, reports.as_markdown(suite), reports.MARKDOWN_START)

    def write_no_verdict(self, reason: str) -> None:
        """An earlier suite's green report must not stand for this one."""
        self.write(Suite([reports.without_verdict("suite", reason)]))


def _write(flag: str, path: Path, text: str, start_of_reports: bytes) -> None:
    is_replaceable = path.is_file() and re.match(rb"\Z|" + start_of_reports, start_of(path, 100))
    if path.exists() and not is_replaceable:
        raise RecordError(f"{flag} {path} exists, and is no such report. Give another name, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(inert(text).encode(errors="backslashreplace"))


def run_suite(
    request: "Request",
    profiles: Sequence[str] | None,
    judge: Callable[[str, "Request"], Entry],
    report_files: ReportFiles,
    form: str,
    baselines: Path | None = None,
    nothing: Mapping[str, object] = {},
) -> int:
    """Run `profiles` with the rest of `request`, and return the worst status. None stands for all of the project's.

    `nothing` is what the command adds to the JSON of a profile without a verdict.
    """
    from accuracy_kit.workflows.run import prepare, under_torchrun

    def entry_of(name: str, profile: str | None) -> Entry:
        try:
            return judge(name, replace(request, profile=profile, out=out / name))
        except BrokenPipeError:
            raise
        except Exception as error:
            output.quote(error)
            results = error.results if isinstance(error, AccuracyKitError) else {}
            return reports.without_verdict(name, reason_for(error), {**nothing, **results})

    if under_torchrun():
        raise ProfileError("torchrun can start only one profile, and this is a suite. Run each profile by itself.")
    given = [str(path) for path in files.of_project()] if profiles is None else profiles
    chosen = _by_name(given) if given else {prepare(request).name: None}
    suite = Suite(
        [reports.without_verdict(name, "the suite ended before this profile did", nothing) for name in chosen]
    )
    suite.notes += _left_out(list(chosen), baselines) if profiles is None else []
    out = folders.claim_empty(request.out, "suite")
    suite.folder = str(out)
    # Writing at each turn finds a bad path early, and leaves a red report if we are killed.
    report_files.write(suite)
    try:
        for index, (name, profile) in enumerate(chosen.items()):
            started = time.monotonic()
            entry = entry_of(name, profile)
            suite.entries[index] = replace(entry, seconds=time.monotonic() - started)
            report_files.write(suite)
            if entry.status and form == "text":
                output.report(entry.title, entry.sections, form, "red")
                output.result("")
            if stop_signals:
                break
    except KeyboardInterrupt:
        output.note("error: interrupted")
    _print(suite, form)
    return suite.status


def _by_name(profiles: Sequence[str]) -> dict[str, str | None]:
    names = list(map(files.name_of, profiles))
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        twins = shlex.join(profile for profile in profiles if files.name_of(profile) == name)
        raise ProfileError(f"{twins} would share the baseline {name}. Give each profile once, under a name of its own.")
    return dict(zip(names, profiles, strict=True))


def _left_out(names: Sequence[str], baselines: Path | None) -> list[str]:
    nested = sorted(str(path) for path in files.PROJECT.glob("*/**/*.toml"))
    unused = sorted({path.parent.name for path in baselines.glob("*/*.parquet")} - set(names)) if baselines else []
    notes = {"profiles in subfolders were not run": nested, "baselines with no profile were not checked": unused}
    return [f"{what}: {listed(found)}" for what, found in notes.items() if found]


def _print(suite: Suite, form: str) -> None:
    if form == "json":
        output.result_json(reports.as_json(suite))
    elif form == "markdown":
        output.result(reports.as_markdown(suite))
    else:
        output.result(reports.as_text(suite), "red" if suite.status else "green")
