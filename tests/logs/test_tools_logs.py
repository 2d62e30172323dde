"""Logs that ms-swift, torchtitan, nanoGPT and Trainer 4 wrote, against the runs that wrote them. See write.py there."""

from pathlib import Path

import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import answer, find, judge, variant
from text_variants import VARIANTS

SAMPLES = Path(__file__).parent / "tools_logs"
# Each with the number of values that it shares with its run.
LOGS = {
    "ms-swift/logging.jsonl": 14,
    "ms-swift/printed.log": 14,
    "nanogpt/printed.log": 8,
    "torchtitan/printed.log": 16,
    "trainer-4/printed.log": 12,
    "trainer-4/trainer_state.json": 12,
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_matches_its_run_and_no_other(name, tmp_path):
    def change(rows):
        find(rows, 6, "loss", "loss#2")["value"] += 0.004

    log = SAMPLES / name
    result = answer("compare", log.parent / "records.parquet", log)
    assert (result["verdict"], result["compared"]["records"]) == ("within_tolerance", LOGS[name])
    if name.startswith("ms-swift"):
        assert answer("compare", log.parent / "records.parquet", log, "--next-rate", "reference")["passed"]
    changed = variant(open_one(log.parent / "records.parquet"), tmp_path / "changed", change).path
    first = answer("compare", changed, log, expect=1)["first"]
    assert (first["step"], first["name"]) == (6, "loss")


def test_two_logs_of_one_training_match():
    for printed, saved in (("ms-swift/printed.log", "logging.jsonl"), ("trainer-4/printed.log", "trainer_state.json")):
        result = judge(SAMPLES / printed, (SAMPLES / printed).with_name(saved))
        assert result["passed"]
        assert result["compared"]["records"] >= 14


@pytest.mark.parametrize("name", LOGS)
def test_the_way_that_it_was_saved_changes_nothing(name, tmp_path):
    clean = open_one(SAMPLES / name).rows
    for mess, change in VARIANTS.items():
        content = change((SAMPLES / name).read_text())
        (tmp_path / mess).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            assert open_one(tmp_path / mess).rows == clean, mess
        except AccuracyKitError as error:
            assert mess in ("utf-16 without a mark", "stray bytes"), (mess, error)  # noqa: PT017


def test_torchtitans_total_counts_the_ranks_of_a_tensor_parallel_group_once(tmp_path):
    def with_twins(rows):
        twins = [row | {"rank": row["rank"] + 2} for row in rows if row["kind"] == "loss"]
        return sorted(rows + twins, key=lambda row: row["step"])

    run, log = SAMPLES / "torchtitan/records.parquet", SAMPLES / "torchtitan/printed.log"
    assert judge(variant(open_one(run), tmp_path / "twins", with_twins, ranks=4).path, log)["passed"]
    assert answer("compare", run, log, "--step-loss", "sum", expect=1)["first"]["step"] == 1
