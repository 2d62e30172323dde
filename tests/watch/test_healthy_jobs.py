"""Healthy trainings give no incident, and end with the bits that they have without the kit."""

import subprocess
from pathlib import Path

import pytest

import warm
from program import answer
from watching import endings, job, watch

HEALTHY = Path(__file__).with_name("healthy.py")
KINDS = [
    *("transformer", "convolutions", "scaled", "gan", "policy"),
    *("recurrent", "quantizer", "diffusion", "curriculum", "separable"),
]


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("quantizer", 210),
        pytest.param("transformer", 10, marks=pytest.mark.sweep),
        *(pytest.param(kind, 210, marks=pytest.mark.sweep) for kind in ("scaled", "gan", "curriculum")),
        *(pytest.param(kind, 2000, marks=[pytest.mark.sweep, pytest.mark.long]) for kind in KINDS),
    ],
)
def test_no_incident_and_the_same_bits(kind, steps, tmp_path):
    command = job(kind, steps, script=HEALTHY)
    alone = subprocess.run(command, env=warm.environment(), capture_output=True, text=True, check=True)
    result, found = watch(tmp_path, command, "--recheck-every", 100)
    assert found == []
    assert endings(result.stdout) == endings(alone.stdout)
    shown = answer("show", tmp_path / "watched")
    assert (shown["step"], shown["obstacle"]) == (steps, None)
    assert shown["rechecks"] >= steps // 100
    assert shown["repeating"] > 0.9 or kind == "quantizer"  # which draws from generators of its own
