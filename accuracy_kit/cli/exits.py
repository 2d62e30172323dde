"""How the program ends without a verdict. This must load even where the rest of the installation is broken."""

import os
import traceback

from accuracy_kit.errors import AccuracyKitError

NO_VERDICT = 2

stop_signals: list[int] = []
"""Those that have arrived. A launch turns one into a failure of its training, so a suite looks here."""


def reason_for(error: BaseException) -> str:
    if isinstance(error, AccuracyKitError):
        return str(error)
    if isinstance(error, OSError):
        cause = f"{error.filename or 'a file'}: {error.strerror or error}"
        return f"{cause}. Check the path, its permissions and the free space."
    return unexpected(error)


def unexpected(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if os.environ.get("ACCURACY_KIT_TRACEBACK"):
        traceback.print_exception(error)
    return f"unexpected {type(error).__name__}: {error}. This is a bug; ACCURACY_KIT_TRACEBACK=1 shows where."
