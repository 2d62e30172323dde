"""A spike is judged against the job's own history."""

import numpy as np
import pytest

from accuracy_kit.checks import GRADIENT_NORM, LOSS, Trend

STEPS = np.arange(1, 2001)
LEVELS = {
    "steady": np.ones(len(STEPS)),
    "warm-up": np.minimum(STEPS / 100, 1) ** 2,
    "converging": np.exp(-STEPS / 100) + 1e-4,
    "a drop at each epoch": 0.3 ** (STEPS // 400),
}


def spikes_in(values, what=GRADIENT_NORM, sizes=None):
    trend, found = Trend(what), []
    for step, value, size in zip(STEPS, values, np.ones(len(values)) if sizes is None else sizes, strict=True):
        rise = trend.rise(value, size)
        trend.add(value, size, is_usual=not rise)
        found += [step] * bool(rise)
    return found


@pytest.mark.parametrize("shape", LEVELS)
@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_only_the_leaps_are_spikes(shape, noise):
    values = LEVELS[shape] * np.random.default_rng(0).lognormal(0, noise, len(STEPS))
    assert spikes_in(values) == []
    values[[299, 329]] *= 200
    assert spikes_in(values) == [300, 330]


def test_a_leap_out_of_a_steep_fall():
    values = [4.2, 3.9, 3.3, 2.6, 1.7, 0.9, 0.4, 0.15, 0.07, 0.034, 0.019, 1.96, 0.0096]
    assert spikes_in(np.pad(values, (0, len(STEPS) - len(values)), "edge"), LOSS) == [12]


def test_a_loss_of_either_sign():
    values = np.random.default_rng(0).normal(size=len(STEPS))
    assert spikes_in(values, LOSS) == []
    values[499] = 50
    assert spikes_in(values, LOSS) == [500]


def test_a_short_batch_may_be_noisier():
    values, sizes = np.random.default_rng(0).lognormal(0, 0.05, len(STEPS)), np.full(len(STEPS), 64)
    values[499], sizes[499] = 10, 1
    assert (spikes_in(values, sizes=sizes), spikes_in(values)) == ([], [500])


def test_first_losses_that_lie_close_by_chance_do_not_make_noise_a_spike():
    values = np.random.default_rng(0).chisquare(8, len(STEPS)) / 8
    values[:7] = [0.8, 0.78, 0.81, 0.8, 0.79, 0.8, 1.9]
    assert spikes_in(values, LOSS) == []
    values[6] = 20
    assert spikes_in(values, LOSS) == [7]
