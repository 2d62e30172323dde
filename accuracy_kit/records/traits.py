"""What a source can hold. A record carries this, so that nothing after its reader asks for its format."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    description: str = "a run"
    """What messages call the source."""
    kinds: Sequence[str] | None = None
    """The kinds of row that it can hold, or None for all of them."""
    has_steps: bool = True
    """False for the state of one moment, such as a checkpoint."""
    counts_by_position: bool = False
    """Whether its lines have no step numbers, so that their order and a count of micro-batches give the steps."""
    is_printed: bool = False
    """Whether it holds one decimal number for each step and name, in place of bits."""

    @property
    def is_training(self) -> bool:
        """Whether the recorder made it from a live training."""
        return self.kinds is None


_SCALARS = ["loss", "grad", "grad_norm", "lr", "buffer", "param_norm"]
# The first release stored only these names.
BY_FORM = {
    "run": Traits(),
    "checkpoint": Traits("a checkpoint", ["checkpoint"], has_steps=False),
    "log": Traits("an alignment log", ["token_loss", "loss"], counts_by_position=True),
    "golden": Traits("a file of golden values", _SCALARS, is_printed=True),
    "losses": Traits("a file of losses", ["loss"], is_printed=True),
}
