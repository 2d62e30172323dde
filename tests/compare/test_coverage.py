"""Rows that could not be judged are accounted for, and allow no pass."""

import pytest

from accuracy_kit.compare.accounts import UNJUDGED
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.errors import IncomparableError


def test_unjudged_rows_are_no_pass_even_without_a_doubt_of_their_own():
    total, window = Coverage(), Coverage()
    window.omit(*UNJUDGED, 2, 1)
    window.balance(held=[5, 4], judged=[3, 3])
    total.add(window)
    total.add(window)
    account = total.as_json()
    assert (account["left_out"], [(gap["run"], gap["reference"]) for gap in account["unjudged"]]) == ([], [(4, 2)])
    with pytest.raises(IncomparableError, match="not all could be judged"):
        total.require_proof()
