"""The kinds of row, in the order of a step, and what each is like."""

from enum import Flag, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Is(Flag):
    given = auto()
    """No earlier row goes into it."""
    drawn = auto()
    """Its integers are the same or not, so a distance would mean nothing."""
    of_data = auto()
    """Each rank and micro-batch has its own."""
    by_sample = auto()
    """Another layout divides it otherwise, along its first dimension."""
    in_any_order = auto()
    """The script decides the order of its rows."""
    weight = auto()
    gradient = auto()
    scaled = auto()
    """Under a loss scale it overflows now and then, and the step is skipped."""
    summary = auto()
    """It is one number that sums up many."""
    logged = auto()
    """Trainers print it."""
    updated = auto()
    """The optimizer writes it."""
    derived = auto()
    """It follows from the main weights, and not every layout has it."""
    at_a_cadence = auto()
    """`record.every` applies to it."""
    unbounded = auto()
    """It may hold infinities by design, as masks and running statistics do."""
    unread = auto()
    """No row shows that the training reads it."""
    after_a_step = auto()
    """It comes about between updates, and counts as a row of the step before."""
    left_behind = auto()


_TABLE = {
    "rollout": Is.of_data | Is.unbounded,
    "input": Is.given | Is.drawn | Is.of_data | Is.by_sample | Is.unbounded,
    "rng": Is.drawn,
    "compute_weight": Is.weight | Is.derived | Is.at_a_cadence,
    "activation": Is.of_data | Is.by_sample | Is.in_any_order | Is.at_a_cadence | Is.unbounded,
    "token_loss": Is.of_data,
    "loss": Is.of_data | Is.summary | Is.logged,
    "grad": Is.gradient | Is.scaled | Is.at_a_cadence,
    "grad_norm": Is.scaled | Is.summary | Is.logged,
    "clip_coef": Is.scaled | Is.summary,
    "clipped_grad": Is.gradient | Is.scaled | Is.at_a_cadence,
    "lr": Is.given | Is.of_data | Is.logged,
    "weight": Is.weight | Is.updated | Is.at_a_cadence,
    "cast_weight": Is.weight | Is.updated | Is.derived | Is.at_a_cadence,
    "buffer": Is.at_a_cadence | Is.unbounded | Is.unread,
    "optimizer": Is.updated | Is.at_a_cadence,
    "param_norm": Is.summary | Is.logged | Is.derived | Is.unread,
    "evaluation": Is.of_data | Is.by_sample | Is.in_any_order | Is.unbounded | Is.after_a_step,
    "saved": Is.in_any_order | Is.unbounded | Is.unread | Is.after_a_step | Is.left_behind,
    "exit_weight": Is.unbounded | Is.unread | Is.after_a_step | Is.left_behind,
    "checkpoint": Is.unbounded | Is.unread | Is.left_behind,
}


def kinds_that(attributes: Is) -> tuple[str, ...]:
    """The kinds with any of the attributes."""
    return tuple(kind for kind, own in _TABLE.items() if own & attributes)


KINDS = tuple(_TABLE)
AFTER_A_STEP = kinds_that(Is.after_a_step)
OUTCOMES = kinds_that(Is.after_a_step | Is.left_behind)


def codes_of(kinds: pa.ChunkedArray) -> np.ndarray:
    """Places in KINDS. An unknown kind comes after them."""
    return pc.index_in(kinds, pa.array(KINDS)).fill_null(len(KINDS)).to_numpy()
