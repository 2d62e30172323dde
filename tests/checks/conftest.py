import functools

import pytest

from catalogue import CASES, ranks_of
from forked_runs import recorded_run, unrecorded_checksums


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A function that gives a training's recorded run, and makes each only once."""

    @functools.cache
    def run(name, bug):
        return recorded_run(name, ranks_of(name), bug, tmp_path_factory.mktemp(name))

    return lambda name, bug=False: run(name, bug)


@pytest.fixture(scope="session")
def unrecorded():
    """A function that gives the checksums that a training ends with when the kit is not there."""

    @functools.cache
    def checksums_on(ranks):
        return unrecorded_checksums([(name, bug) for name, bug in CASES if ranks_of(name) == ranks], ranks)

    return lambda name, bug=False: checksums_on(ranks_of(name))[name, bug]
