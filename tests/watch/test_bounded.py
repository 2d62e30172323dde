"""What a job keeps does not grow with its steps, and what is thinned keeps its peaks."""

import numpy as np

from accuracy_kit.watch import incidents
from accuracy_kit.watch.history import History, Thinned
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.plan import Folder


def test_thinned_points_are_the_means_and_peaks_of_their_stretches():
    values, table = np.random.default_rng(0).lognormal(size=5000), Thinned(16, 1)
    values[1234] = np.nan
    for step, value in enumerate(values, 1):
        table.add(step, [value])
    steps, means, highs = table.points()
    assert len(steps) == 32
    assert np.diff(steps).max() <= 2 * 5000 / 16
    assert steps[-16:].tolist() == list(range(4985, 5001))
    stretches = np.split(values, steps[:-1])
    np.testing.assert_allclose(means[:, 0], list(map(np.nanmean, stretches)))
    assert highs[:, 0].tolist() == list(map(np.nanmax, stretches))


def test_a_history_keeps_its_size_and_goes_back_to_a_checkpoint(tmp_path):
    history, sizes = History(), set()
    for step in range(1, 6001):
        history.curves.add(step, (1 / step, 2.0, 0.1))
        if step % 1500 == 0:
            sizes.add(len(history.as_bytes()))
    assert len(sizes) == 1
    (tmp_path / "kept.npz").write_bytes(history.as_bytes())
    again = History.read(tmp_path / "kept.npz")
    np.testing.assert_array_equal(again.curves.points().means, history.curves.points().means)
    again.rewind(5500)
    assert again.curves.points().steps[-1] == 5500
    (tmp_path / "kept.npz").write_bytes(history.as_bytes()[:1000])
    assert History.read(tmp_path / "kept.npz") is None


def test_the_first_and_the_latest_incidents_are_kept(tmp_path):
    folder = Folder(tmp_path)
    for step in range(1, 111):
        incidents.write(folder, Incident("spike", step, "", launch="a"), b"batch")
    kept = incidents.places(folder)
    assert (len(kept), kept[0].name, kept[-1].name) == (100, "1", "110")
    assert sum((place / incidents.BATCH).exists() for place in kept) == 10
    assert incidents.write(folder, Incident("spike", 110, "", launch="a")) is None
    assert incidents.write(folder, Incident("spike", 110, "", launch="b")).name == "110-2"
