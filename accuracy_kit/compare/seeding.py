"""What the kit's own seed has to do with a difference between two runs."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records.schema import Metadata, Record

_ROWS = {"torch": ("torch", "cuda", "portable"), "numpy": ("numpy",), "python": ("python",)}
_CALLS = {"torch": "torch.manual_seed", "numpy": "numpy.random.seed", "python": "random.seed"}
_NAMES = {"torch": "torch's", "numpy": "NumPy's", "python": "Python's"}


def generators_named(kinds: list[str]) -> str:
    return f"{' and '.join(_NAMES.get(kind, kind) for kind in kinds)} generator{'s' * (len(kinds) > 1)}"


def _had_plain_seed(metadata: Metadata) -> bool:
    """Release 0.1 gave every generator the profile's `seed` itself."""
    return metadata.seeded_by_kit is None and bool(metadata.profile.get("deterministic")) and metadata.was_launched


def are_seeded_otherwise(side: Record, run: Metadata, reference: Metadata) -> np.ndarray:
    """The states of the generators that two releases seeded each in its way. What was drawn shows in other rows."""
    is_across = _had_plain_seed(run) != _had_plain_seed(reference)
    kinds = [*(run.seeded_by_kit or ()), *(reference.seeded_by_kit or ())] if is_across else []
    if not kinds:
        return np.zeros(len(side.rows), bool)
    names = pa.array([name for kind in kinds for name in _ROWS.get(kind, ())], pa.string())
    return side.is_of("rng") & pc.is_in(pc.replace_substring_regex(side.rows["name"], r"#\d+$", ""), names).to_numpy()


def notes_on(first: dict[str, Any], run: Metadata, reference: Metadata) -> list[str]:
    """For a red result, whose first differing row is `first`."""
    ours, theirs = run.seeded_by_kit or [], reference.seeded_by_kit or []
    if _had_plain_seed(run) != _had_plain_seed(reference):
        old, label = (run, "run") if _had_plain_seed(run) else (reference, "reference")
        # A script may draw its weights first, and seed torch only then.
        kinds = ours or theirs or ["torch"] * (first["step"] == 0 and first["kind"] == "weight")
        seed = f"{old.profile['seed']}{' + rank' * (old.ranks > 1)}"
        calls = " and ".join(f"{_CALLS[kind]}({seed})" for kind in kinds if kind in _CALLS)
        fact = "the script draws" if ours or theirs else "that matters only if the script draws"
        upgrade = (
            f"the {label} is from release 0.1, which seeded a script's generators otherwise, and {fact} from "
            f"{generators_named(kinds)} before any seed of its own. To upgrade, call {calls} at its start, which "
            "gives the old bits, or bless a new run"
        )
        return [upgrade] * bool(kinds)
    if run.seeded_by_kit is None or reference.seeded_by_kit is None:
        return []
    sides = (("this run", "the reference", ours, theirs), ("the reference", "this run", theirs, ours))
    return [
        f"{one} draws from {generators_named(kinds)} without seeding it, which {other} does not"
        for one, other, own, others in sides
        if (kinds := [kind for kind in own if kind not in others])
    ]
