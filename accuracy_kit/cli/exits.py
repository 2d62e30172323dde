"""How the program ends without a verdict. This must load even where the rest of the installation is broken."""

import os
import traceback

NO_VERDICT = 2


def unexpected(error: BaseException) -> str:
    """Describe an error that was not raised on purpose."""
    if os.environ.get("ACCURACY_KIT_TRACEBACK"):
        traceback.print_exception(error)
    return f"unexpected {type(error).__name__}: {error}. This is a bug; ACCURACY_KIT_TRACEBACK=1 shows where."
