"""The list of checks: ours, and those that other packages bring by the entry point `accuracy_kit.checks`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from accuracy_kit.checks.accumulation import Accumulation
from accuracy_kit.checks.base import Check
from accuracy_kit.checks.clipping import Clipping
from accuracy_kit.checks.deliveries import Deliveries
from accuracy_kit.checks.final_weights import FinalWeights
from accuracy_kit.checks.forward_passes import EvaluationMode, UnmovedCopies
from accuracy_kit.checks.non_finite import NonFinite
from accuracy_kit.checks.norms import Norms
from accuracy_kit.checks.replicas import Replicas
from accuracy_kit.checks.rollouts import Rollouts
from accuracy_kit.checks.shared_data import SharedData
from accuracy_kit.checks.spikes import Spikes
from accuracy_kit.checks.stale_weights import Roundings, StaleWeights
from accuracy_kit.checks.stuck_weights import IdleWeights, StuckWeights
from accuracy_kit.checks.token_weights import TokenWeights
from accuracy_kit.checks.twins import Twins
from accuracy_kit.checks.updates import Updates
from accuracy_kit.checks.zero_gradients import ZeroGradients
from accuracy_kit.errors import ProfileError, RecordError, failure_of, suggest
from accuracy_kit.profile import imports, plugins

if TYPE_CHECKING:
    from accuracy_kit.capture.bus import Listener
    from accuracy_kit.capture.recording import Recording

# Records store these names. Of the findings of one step, an earlier check's comes first.
BUILT_IN: dict[str, type[Check]] = {
    "non-finite": NonFinite,
    "stale-weights": StaleWeights,
    "norms": Norms,
    "clipping": Clipping,
    "replicas": Replicas,
    "accumulation": Accumulation,
    "evaluation-mode": EvaluationMode,
    "deliveries": Deliveries,
    "idle-weights": IdleWeights,
    "unmoved-copies": UnmovedCopies,
    "stuck-weights": StuckWeights,
    "roundings": Roundings,
    "twins": Twins,
    "final-weights": FinalWeights,
    "token-weights": TokenWeights,
    "shared-data": SharedData,
    "updates": Updates,
    "zero-gradients": ZeroGradients,
    "rollouts": Rollouts,
    "spikes": Spikes,
}
CAUSES = ("router-gradient", "gradient-scaled", "lr-differs", "input-differs", "weight-changed")
"""The codes that only a comparison gives, and that a profile may allow too."""
AUDITS = (
    *("future-leak", "document-leak", "padding-leak", "sample-leak", "labels-shifted"),
    *("gradient-wrong", "operator-wrong", "compiled-differs", "recompute-differs", "decode-differs"),
)
"""The same for those that only `audit` gives."""
WATCHING = "watching checks"
"""The topic under which a rank names the other packages' checks that watch it."""


def all_checks() -> dict[str, type[Check]]:
    guests = plugins.installed("check", Check)
    for name, kind in guests.items():
        if name in BUILT_IN:
            raise RecordError(f"the installed check {name} has the name of a built-in one. Rename or uninstall it.")
        if not isinstance(kind.codes, Collection) or isinstance(kind.codes, str):
            raise RecordError(f"the check {name} has codes = {kind.codes!r}. Make that a tuple of its codes.")
    return BUILT_IN | guests


def codes_of_one_run() -> list[str]:
    return list(dict.fromkeys(code for kind in all_checks().values() for code in kind.codes))


def require_known(codes: Iterable[str]) -> None:
    known = dict.fromkeys([*codes_of_one_run(), *CAUSES, *AUDITS])
    for code in codes:
        if code not in known:
            raise ProfileError(f"allow_findings: there is no finding {code!r} to allow. {suggest(str(code), known)}")


def watchers_for(recording: "Recording") -> Iterator[type["Listener"]]:
    for name, kind in all_checks().items():
        if kind.watcher:
            with blaming(name):
                watcher = imports.resolve(kind.watcher)
                if name not in BUILT_IN:
                    recording.shield.guests[watcher] = f"the check {name}"
                    recording.add_evidence(WATCHING, name)
            yield watcher


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if name in BUILT_IN:
            raise
        raise RecordError(f"{failure_of(f'the check {name}', error)}.") from error
