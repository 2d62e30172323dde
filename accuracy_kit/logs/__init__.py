"""Other tools' logs, as curves. These names are all that other features use."""

from accuracy_kit.logs.alignment import align
from accuracy_kit.logs.alignment.logs import require_log_for_flags
from accuracy_kit.logs.source import Curves, Log, TokenLog

__all__ = ["Curves", "Log", "TokenLog", "align", "require_log_for_flags"]
