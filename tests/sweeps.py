"""Split like cases into the few that always run and the many that `pytest -m sweep` runs."""

import pytest


def cases(default, swept=(), long=()):
    """For `parametrize`."""
    return [
        *default,
        *(pytest.param(case, marks=pytest.mark.sweep) for case in swept),
        *(pytest.param(case, marks=[pytest.mark.sweep, pytest.mark.long]) for case in long),
    ]


def needed(request, default, swept):
    """For a fixture that prepares a module's cases in one go: those that the selected tests use."""
    tests = [item for item in request.session.items if item.path == request.path]
    is_swept = {item.get_closest_marker("sweep") is not None for item in tests}
    return [*(default if False in is_swept else ()), *(swept if True in is_swept else ())]
