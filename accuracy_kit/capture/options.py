"""What a user chooses to have recorded."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch.optim import Optimizer

from accuracy_kit.capture import launcher, modules
from accuracy_kit.capture.adapters.base import Adapter, parameters_of
from accuracy_kit.errors import RecordError
from accuracy_kit.records.token_steps import EXPECTED, Choice, is_choice, joined


@dataclass(frozen=True)
class Options:
    """The patterns are globs over the names of parameters and buffers, and for `activations` of modules."""

    every: int = 1
    include: Sequence[str] = ("*",)
    exclude: Sequence[str] = ()
    per_rank: Sequence[str] = ()
    activations: Sequence[str] = ()
    sketches: bool = True
    token_steps: Choice = "all"

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise RecordError(f"every = {self.every!r} is not a cadence. Give a whole number of steps, from 1.")
        if not is_choice(self.token_steps):
            raise RecordError(f"token_steps = {self.token_steps!r:.60} is not valid: {EXPECTED}.")
        # A report says to name a step with --set, and that must reach a script's own Recorder too.
        of_profile = launcher.profile().get("record", {}).get("token_steps", "all")
        object.__setattr__(self, "token_steps", joined(self.token_steps, of_profile))
        for key in ("include", "exclude", "per_rank", "activations"):
            if isinstance(patterns := getattr(self, key), str):
                object.__setattr__(self, key, [patterns])


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def unmatched(options: Options, adapter: Adapter, optimizers: Sequence[Optimizer]) -> dict[str, Sequence[str]]:
    """The patterns that match nothing, each with names that there are. A mistyped one would record too little."""
    parameters = parameters_of(*optimizers)
    tensors = [*adapter.names(), *(name for name, _ in (*adapter.pieces("weight", parameters), *adapter.buffers()))]
    parts = [prefix[:-1] for prefix, _ in modules.modules_of(adapter.models) if prefix]
    return {
        f"{key} pattern {pattern!r}": names[:4]
        for key, names in (("include", tensors), ("activations", parts))
        for pattern in getattr(options, key)
        if pattern != "*" and not any(matches(name, [pattern]) for name in names)
    }
