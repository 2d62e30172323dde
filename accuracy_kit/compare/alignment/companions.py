"""The files beside a checkpoint's weights count, unless one side has weights alone."""

import glob
from fnmatch import fnmatchcase

from accuracy_kit.compare import naming
from accuracy_kit.compare.alignment.aligned import Aligned
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.schema import Record


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    for side, other in ((run, reference), (reference, run)):
        for file in _loaded(side):
            is_ignored = any(fnmatchcase(f"{file}:", pattern) for pattern in scope.ignore)
            if other.metadata.companions.get(file) is False and not is_ignored:
                raise IncomparableError(
                    f"{file} loads in {side.path}, but not in {other.path}. Give that file to `accuracy-kit show` "
                    f"to learn why, or leave it out with --ignore '{file}:*'."
                )
    ours, theirs = _loaded(run), _loaded(reference)
    # What was blessed must still be saved.
    if bool(ours) == bool(theirs) or (theirs and reference.metadata.source == "baseline"):
        return Aligned(run, reference)
    note = f"only the {'run' if ours else 'reference'} has files beside its weights: {listed(ours or theirs)}"
    return Aligned(_weights(run), _weights(reference), [note])


def _loaded(record: Record) -> list[str]:
    return [file for file, is_loaded in record.metadata.companions.items() if is_loaded]


def _weights(record: Record) -> Record:
    return naming.without(record, [f"{glob.escape(file)}:*" for file in _loaded(record)])
