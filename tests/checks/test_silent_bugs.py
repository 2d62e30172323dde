"""Each bug is caught just as the manual says, and no correct training raises an alarm."""

import json
import re
import shutil

import pytest

from accuracy_kit.checks import findings_of, notes_on
from accuracy_kit.checks.registry import AUDITS, BUILT_IN, CAUSES
from accuracy_kit.compare.scope import Scope
from accuracy_kit.verdicts import compare
from catalogue import BUGS, CASES, CORRECT, TRAININGS
from forked_runs import command_of, recorded_run
from program import ROOT, answer, codes, kit, report
from tiny_parts import BATCH, FEATURES

PAGE = (ROOT / "docs" / "findings.md").read_text()
ROWS = [line.split("|") for line in PAGE.splitlines() if line.startswith("| `")]
CAUGHT = {
    **{name: f"One run: {row[1].strip()}" for row in ROWS for name in re.findall(r"`(\w+)`", row[3])},
    **dict.fromkeys(["rng_after_fetch", "moments_rounded_on_resume"], "`verify --resume`"),
    "left_in_eval_mode": "A baseline, and a note",
    "checkpointing_cuts_the_graph": "A baseline, and a note",
    "rollouts_from_stale_weights": "A baseline, and a note",
    "recomputed_with_new_dropout": "A baseline",
    "schedule_counts_micro_batches": "A baseline",
    "labels_shifted_twice": "A baseline",
    "same_order_every_epoch": "A baseline",
}
NAMED = {
    "replicas_in_norm": "as if each were counted 2 times",
    "clip_before_unscale": "divided by 1024",
    "averaged_after_clipping": "clipping to 0.1 ",
    "reused_module": "1.block.weight (and 1 more) was given several gradients, and they count with the shares 1 : 0",
    "cleared_between_micro_batches": "the shares 0 : 1",
    "short_last_window": "step 3 has 1 micro-batch, but each loss is divided by 3",
    "mean_of_means": "a token of micro-batch 2 weighs 2 times as much as one of micro-batch 1",
    "mean_on_each_rank": "rank 1 weighs 2 times as much as one of rank 0 in the loss of step 1, since they have 12 and",
    "one_seed_for_all_ranks": "ranks 0 and 1 get the same samples",
    "workers_replay_the_stream": "workers 0 and 1 of a DataLoader on rank 0 deliver the same samples",
    "tied_stages": "head.weight starts equal to embed.weight",
    "stages_from_one_seed": "layer1.weight starts as a copy of layer0.weight",
    "empty_export": "is empty",
    "saves_before_the_last_update": "as it was at step 5",
    "saves_one_layer_untrained": "0.weight (and 1 more) is in it as it was before training",
    "left_in_eval_mode": "step 4 trains in evaluation mode",
    "checkpointing_cuts_the_graph": "body.block.weight (and 1 more) is trainable, but got no gradient",
    "rollouts_from_stale_weights": "0.weight never moved",
    "rng_after_fetch": "generator",
    "moments_rounded_on_resume": "the optimizer's state",
}


def caught_by(way):
    return pytest.mark.parametrize("name", [name for name, caught in CAUGHT.items() if caught.startswith(way)])


def test_the_table_is_complete():
    assert CAUGHT.keys() == BUGS.keys() >= NAMED.keys()
    reported = [CAUGHT[name] for name, bug in BUGS.items() if "https:" in bug.__doc__]
    counts = [sum(caught.startswith(way) for caught in reported) for way in ("One run", "`verify", "A baseline")]
    told = "Of the {} that imitate public reports, one run names {}, `verify --resume` {}, and {} need a baseline"
    assert told.format(len(reported), *counts) in " ".join(PAGE.split())
    assert f"{len(CORRECT)} other correct trainings" in PAGE
    listed = {code for row in ROWS for code in re.findall(r"`([\w-]+)`", row[1])}
    assert listed >= {*AUDITS, *CAUSES, *(code for check in BUILT_IN.values() for code in check.codes)}


@caught_by("One run")
def test_one_run_names_it(name, recorded):
    (finding,) = findings_of(recorded(name, bug=True).record)
    assert CAUGHT[name] == f"One run: `{finding.code}`"
    assert NAMED.get(name, "") in finding.message


@pytest.mark.parametrize("name", ["short_last_window", "reused_module", "mean_of_means"])
def test_it_is_named_under_portable_numerics_too(name, tmp_path):
    (finding,) = findings_of(recorded_run(name, 1, True, tmp_path, numerics="portable").record)
    assert NAMED[name] in finding.message


@caught_by("A baseline")
def test_only_a_baseline_catches_it(name, recorded):
    faulty, correct = recorded(name, bug=True).record, recorded(name).record
    assert (findings_of(faulty), compare(faulty, correct, Scope()).verdict) == ([], "diverged")
    usual = notes_on(correct.metadata)
    notes = [NAMED.get(name, "") in note for note in notes_on(faulty.metadata) if note not in usual]
    assert notes == [True] * ("note" in CAUGHT[name])
    assert ["advantages" in note for note in usual] == [True] * name.startswith("rollouts")


@caught_by("`verify")
@pytest.mark.parametrize("bug", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_a_resume_shows_it(name, bug, tmp_path):
    command = command_of(name, 1, bug)
    saving, loading = ["--save", "{checkpoint}", "--save-at", "{step}"], ["--load", "{checkpoint}"]
    lines = [f"command = {json.dumps(command)}", "steps = 4", "[resume]"]
    lines += [f"save = {json.dumps(command + saving)}", f"load = {json.dumps(command + loading)}"]
    (tmp_path / "train.toml").write_text("\n".join(lines))
    result = report("verify", "train.toml", "--resume", 2, cwd=tmp_path, expect=int(bug))
    assert [NAMED[name] in finding["message"] for finding in result["findings"][:1]] == [True] * bug


@pytest.mark.parametrize("name", TRAININGS)
def test_a_correct_training_has_no_finding(name, recorded):
    """With its switch off, each bug's training is a correct one too."""
    assert findings_of(recorded(name).record) == []


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("distillation", "teacher.0.weight starts as a copy of student.0.weight"),
        ("upcycled_experts", "body.experts.1.weight starts as a copy of body.experts.0.weight"),
        ("untied_head", "untied on purpose"),
        ("preference_optimization", "never moved"),
        ("clamped_logit_scale", "logit_scale changed between the update of step 2 and the forward pass of step 3"),
        ("saves_best_weights", "as it was at step 1"),
    ],
)
def test_what_can_be_intended_gets_a_note(name, told, recorded):
    assert told in notes_on(recorded(name).record.metadata)[0]


def test_inputs_of_other_dimensions_under_one_name_are_no_replicas(recorded):
    inputs = recorded("clamped_logit_scale").record.of_kind("input").to_pylist()
    shapes = {row["name"]: row["shape"] for row in inputs if row["name"].startswith("args")}
    assert shapes == {"args.0": [BATCH, FEATURES], "args.0#2": [BATCH]}


@pytest.mark.parametrize(("name", "bug"), CASES)
def test_recording_changes_no_bit(name, bug, recorded, unrecorded):
    assert recorded(name, bug).checksums == unrecorded(name, bug)


def test_a_finding_blocks_blessing_and_a_note_does_not(recorded, tmp_path):
    faulty, noted = (recorded(name, bug=True).record.path for name in ("reused_module", "left_in_eval_mode"))
    assert "gradient-lost" in kit("bless", faulty, "--reason", "None", cwd=tmp_path, expect=2).stderr
    assert codes(report("compare", faulty, shutil.copy(faulty, tmp_path), cwd=tmp_path, expect=1)) == ["gradient-lost"]
    assert "trains in evaluation mode" in " ".join(kit("show", noted, cwd=tmp_path).stdout.split())
    (stored,) = recorded("left_in_eval_mode", bug=True).record.metadata.observations
    assert stored == {"check": "evaluation-mode", "code": None, "step": 4, "sign": "note", "facts": {}}
    assert "trains in evaluation mode" in answer("show", noted)["observations"][0]["message"]
    kit("bless", noted, "--reason", "A note is no fault", cwd=tmp_path)


def test_the_loss_is_shown_without_its_scale(recorded):
    scaled, plain = (recorded(name).record for name in ("loss_scaling", "clipping_by_value"))
    first, expected = (record.of_kind("loss")["value"][0].as_py() for record in (scaled, plain))
    assert first == pytest.approx(expected, rel=0.01)
