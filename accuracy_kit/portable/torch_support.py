"""Portable numerics on several ranks need a newer torch than the rest of the kit does."""

import torch

from accuracy_kit.errors import PortabilityError

# An older torch hides a collective's operation from Python, or gives FSDP2's operators other arguments.
OLDEST_FOR_RANKS = "2.11"
SUPPORTS_RANKS = torch.__version__ >= f"{OLDEST_FOR_RANKS}.0.dev0"  # it compares as a version, not as text


def require_support_for_ranks(what: str) -> None:
    if not SUPPORTS_RANKS:
        raise PortabilityError(
            f"portable numerics need torch {OLDEST_FOR_RANKS} or newer for {what}, and this is torch "
            f'{torch.__version__}. Upgrade torch, or set numerics = "native".'
        )
