"""The steps at which a record keeps each token's loss.

At the others a row of tokens' losses is hashed: it has its digest and its statistics as ever, and no `values`.
"""

import json
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records import limits
from accuracy_kit.records.schema import Metadata

KEY = "record.token_steps"
Choice = Literal["all"] | Sequence[int]
EXPECTED = 'it must be "all" or a list of steps from 1, such as [1, 100]'


def is_choice(given: object) -> bool:
    if isinstance(given, list | tuple | range):
        return all(type(step) is int and 1 <= step <= limits.STEPS for step in given)
    return isinstance(given, str) and given == "all"


def joined(*choices: Choice) -> Choice:
    """The steps of all lists. "all" is the default, so it counts only if there is no list."""
    lists = [choice for choice in choices if choice != "all"]
    return sorted({int(step) for steps in lists for step in steps}) if lists else "all"


def choice_of(metadata: Metadata) -> Choice:
    return metadata.profile.get("record", {}).get("token_steps", "all")


def keeps(metadata: Metadata, step: int) -> bool:
    choice = choice_of(metadata)
    return choice == "all" or step in choice


def as_setting(choice: Choice) -> str:
    """As a profile has it."""
    return f"{KEY} = {json.dumps(choice)}"


def are_hashed(rows: pa.Table) -> np.ndarray:
    """For each row, whether it is of tokens' losses and has nothing of them but a digest and statistics."""
    found = pc.and_(pc.equal(rows["kind"], "token_loss"), rows["norm"].is_valid())
    for column in ("values", "sketch"):
        found = pc.and_(found, rows[column].is_null())
    return found.to_numpy()
