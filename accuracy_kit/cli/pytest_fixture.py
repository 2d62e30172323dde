"""What the pytest fixture gives a test: `compare` and `audit` as assertions."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

import accuracy_kit
from accuracy_kit.audit import report, workflow
from accuracy_kit.baselines.bless import bless
from accuracy_kit.baselines.check import Check, require_all_seen
from accuracy_kit.compare.unseen import Unseen
from accuracy_kit.errors import AccuracyKitError, MissingBaselineError, ProfileError, output_of
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import digests
from accuracy_kit.records.schema import Record
from accuracy_kit.reports.comparison import sections_of, title_of, unseen_lines
from accuracy_kit.reports.layout import as_text, inert
from accuracy_kit.workflows.run import Request, prepare

__tracebackhide__ = True
_ADVICE = 'If this is intended, run the test with --accuracy-bless "REASON".'


class AccuracyFixture:
    def __init__(self, test: str, check: Check, scratch: Path, reason: str | None) -> None:
        plain = re.sub(r"[^\w.-]+", "_", test).lstrip(".-")[:150]
        self._test = plain if plain == test else f"{plain}-{digests.of_bytes(test.encode())[:8]}"
        self._check, self._scratch, self._reason = check, scratch, reason
        self._runs = self._loops = self._unentered = 0

    def check(
        self,
        profile: str | Path,
        settings: Mapping[str, Any] | None = None,
        *,
        device: Literal["cpu", "cuda"] = "cpu",
        name: str | None = None,
    ) -> None:
        """Run a profile, with `settings` as for --set, and hold it against its baseline or the one called `name`."""
        with self._failing():
            request = Request(str(profile), settings or {}, self._out(), device)
            record = prepare(request).run(lambda step, loss: None)
            assert record is not None
            self._judge(record.named(name))

    def audit(
        self,
        training: str | Path | Sequence[str | Path],
        settings: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        skip: Sequence[str] = (),
        device: Literal["cpu", "cuda"] = "cpu",
    ) -> None:
        """Audit a profile, or a command that is given as a list of words. It needs no baseline."""
        with self._failing():
            if step is not None and (type(step) is not int or step < 1):
                raise ProfileError(f"step={step!r} is no step. Give a whole number from 1, or leave it out.")
            profile = str(training) if isinstance(training, str | Path) else None
            command = {} if isinstance(training, str | Path) else {"command": list(map(str, training))}
            request = Request(profile, {**(settings or {}), **command}, self._out(), device)
            found = workflow.audit(
                request, step, False, [skip] if isinstance(skip, str) else skip, lambda text: None, _quote
            )
            if found.status:
                raise AssertionError(inert(as_text(report.title_of(found), report.sections_of(found))))
            if self._check.strict:
                require_all_seen(open_record(found.run), list(found.unseen))
            _warn(found.unseen)

    def recording(
        self, model: Any, optimizer: Any, name: str | None = None, **options: Any
    ) -> AbstractContextManager[Any]:
        """A Recorder whose record is judged as the block ends. The baseline is named after the test."""
        self._unentered += 1
        return self._recording(model, optimizer, name, options)

    def close(self) -> None:
        if self._unentered:
            raise AssertionError(
                "NO VERDICT  nothing was recorded. Write `with accuracy.recording(...):` around the loop."
            )

    @contextmanager
    def _recording(self, model: Any, optimizer: Any, name: str | None, options: Mapping[str, Any]) -> Iterator[Any]:
        self._unentered -= 1
        out, self._loops = self._out(), self._loops + 1
        with accuracy_kit.Recorder(model, optimizer, out, **options) as recorder:
            yield recorder
        with self._failing():
            own = self._test if self._loops == 1 else f"{self._test}-{self._loops}"
            self._judge(open_record(out).named(name or own))

    def _out(self) -> Path:
        self._runs += 1
        return self._scratch / f"run-{self._runs}"

    def _judge(self, record: Record) -> None:
        if self._reason is not None:
            bless([record], self._reason, self._check.baselines)
        comparison = self._check(record)
        if not comparison.passed:
            text = as_text(title_of(comparison), sections_of(comparison, offers_blessing=False))
            raise AssertionError(inert(f"{text}\n\n{_ADVICE}"))
        _warn(comparison.unseen)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except MissingBaselineError as error:
            raise AssertionError(inert(f"NO VERDICT  {error.problem} {_ADVICE}")) from None
        except AccuracyKitError as error:
            _quote(error)
            raise AssertionError(inert(f"NO VERDICT  {error}")) from None


def _quote(error: Exception) -> None:
    print(inert(output_of(error)), file=sys.stderr)  # an assertion's text would go into pytest's JUnit file


def _warn(unseen: Sequence[Unseen]) -> None:
    for line in unseen_lines(unseen):
        warnings.warn(inert(f"unseen {line}"), stacklevel=1)
