"""What the pytest fixture gives a test: `compare` as an assertion."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

import accuracy_kit
from accuracy_kit.baselines.bless import bless
from accuracy_kit.baselines.check import Check
from accuracy_kit.errors import AccuracyKitError, MissingBaselineError, output_of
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
            report = as_text(title_of(comparison), sections_of(comparison, offers_blessing=False))
            raise AssertionError(inert(f"{report}\n\n{_ADVICE}"))
        for line in unseen_lines(comparison.unseen):
            warnings.warn(inert(f"unseen {line}"), stacklevel=1)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except MissingBaselineError as error:
            raise AssertionError(inert(f"NO VERDICT  {error.problem} {_ADVICE}")) from None
        except AccuracyKitError as error:
            print(inert(output_of(error)), file=sys.stderr)  # an assertion's text would go into pytest's JUnit file
            raise AssertionError(inert(f"NO VERDICT  {error}")) from None
