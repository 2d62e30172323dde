"""Find the rows that a record of today has in common with one of an earlier release, or refuse the pair."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import seeding
from accuracy_kit.compare.accounts import Sides, of_one, without_names, without_rows
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.pairing import partners
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.migrate import Unread
from accuracy_kit.records.schema import AMP_SCALE, COMPILED_OUTPUT, FUSED_HEAD, Record


def in_common(run: Record, reference: Record, coverage: Coverage) -> Sides:
    sides = run, reference
    require_same_recording(sides, _otherwise)
    for role, old, new in (("run", *sides), ("reference", *sides[::-1])):
        if later := [kind for kind in old.metadata.later_kinds if kind not in new.metadata.later_kinds]:
            # That release had an evaluation for each token of a rollout.
            later += ["evaluation"] * ("rollout" in later and _has_sampled(new))
            what = f"kinds that the {role}'s release could not record; bless a new run to cover them"
            sides = without_rows(sides, [side.is_of(*later) for side in sides], Ground.not_held, what, coverage)
        if Unread.saves in unread_by(old, new):
            what = f"saves and evaluations that the {role}'s release recorded otherwise; bless a new run to cover them"
            lone = [_read_otherwise(*sides), _read_otherwise(*sides[::-1])]
            sides = without_rows(sides, lone, Ground.not_held, what, coverage)
    seeded = [seeding.are_seeded_otherwise(side, run.metadata, reference.metadata) for side in sides]
    what = "generators that the two releases seed each in its way"
    return without_rows(sides, seeded, Ground.not_held, what, coverage)


def _has_sampled(record: Record) -> bool:
    return "samples" in record.metadata.capabilities or _has(record, "evaluation", "sampled.")


def _read_otherwise(side: Record, other: Record) -> np.ndarray:
    is_number = pc.is_in(side.rows["dtype"], pa.array(["bool", "int64", "float64"])).to_numpy()
    # That release had single numbers only, and this one also has lists of them.
    is_old = Unread.saves in side.metadata.unread
    is_number = is_number & (pc.list_value_length(side.rows["shape"]).fill_null(0).to_numpy() <= 1 - is_old)
    is_compiled = pc.starts_with(side.rows["name"], COMPILED_OUTPUT).to_numpy()
    is_sharded = side.is_of("saved") & (side.metadata.adapter == "megatron" and not is_old)
    found = side.is_of("saved", "evaluation") & (is_number | is_compiled | is_sharded)
    return found & (partners(side.rows, other.rows) < 0) if found.any() else found


def require_same_recording(sides: Sides, otherwise: Callable[[Record, Record], str | None]) -> None:
    """`otherwise` is given a later record and one of format 1, and says how that release differed, if it matters."""
    for new, old in (sides, sides[::-1]):
        if old.metadata.made_in_format == 1 < new.metadata.made_in_format and (how := otherwise(new, old)):
            raise IncomparableError(
                f"{old.path} is from a release that {how}, so it cannot be held against {new.path}. Make it again "
                "with this release from the code that it stands for and, if it is a baseline, bless that."
            )


def unread_by(old: Record, new: Record) -> list[str]:
    return [what for what in old.metadata.unread if what not in new.metadata.unread]


def without_unread(
    sides: Sides, place: int, names: list[str], shown: list[str], coverage: Coverage, notes: list[str]
) -> Sides:
    """The side at `place` has rows of these names, which the other's release did not read."""
    old = sides[1 - place].path
    if names:
        notes.append(f"not compared, since {old} was made without them: {listed(shown)}. Bless again to cover them")
    return without_names(sides, of_one(place, names), Ground.not_held, "what an earlier release did not read", coverage)


def _otherwise(new: Record, old: Record) -> str | None:
    if not (new.metadata.is_run and old.metadata.is_run):
        return None
    if new.metadata.adapter not in ("torch", "reference"):
        return f"did not know the names of a training under {new.metadata.adapter}"
    if _has(new, "optimizer", AMP_SCALE):
        return "recorded losses with their loss scale"
    if _has(new, "token_loss", FUSED_HEAD):
        return "did not record the tokens' losses of a fused head"
    wide, narrow = _exact(new, pc.field("dtype") != "float32"), _exact(old, pc.field("dtype") == "float32")
    return "kept wider values in FP32" if (partners(wide, narrow) >= 0).any() else None


def _has(record: Record, kind: str, name: str) -> bool:
    return bool(pc.any(pc.starts_with(record.of_kind(kind, columns=["name"])["name"], name)).as_py())


def _exact(record: Record, has_dtype: pc.Expression) -> pa.Table:
    is_exact = pc.field("values").is_valid() | pc.field("value").is_valid() | (pc.field("kind") == "token_loss")
    return record.rows.filter(is_exact & has_dtype)
