"""Each way in which sampler and trainer part is named from one run, and each right way to write the loop is silent."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from reinforcing import Loop, logits_of, new_policy, train

from accuracy_kit import Recorder, digest
from accuracy_kit.checks import findings_of, notes_on
from accuracy_kit.readers.registry import open_one
from sweeps import cases

BF16 = torch.bfloat16
COPY, SERVER = Loop(engine="copy"), Loop(engine="server")
HIDDEN = Loop(engine="server", draw="hidden", hands_in="logprobs", rows=24)
HEALTHY = {
    "plain": Loop(),
    "uncached": Loop(cached=False, draw="categorical", layout="unfed"),
    "sorted": Loop(draw="sorted", top_p=0.8, renormalises=True),
    "sorted in bf16": Loop(draw="sorted", top_k=8, renormalises=True, dtype=BF16),
    "gumbel": replace(COPY, draw="gumbel"),
    "sampling past the end": Loop(pads_the_finished=False),
    "packed": replace(COPY, layout="packed", rows=6),
    "in place": Loop(in_place=True, micro_batches=3),
    "entropy": Loop(entropy=0.05, layout="unfed"),
    "entropy in bf16": Loop(entropy=0.02, dtype=BF16, objective="binary"),
    "entropy and a full KL": Loop(entropy=0.05, kl=0.1, lr=1e-2),
    "several updates": replace(COPY, updates=3, steps=6, lr=1e-2),
    "bf16": replace(COPY, dtype=BF16),
    "autocast": Loop(autocast=True),
    "engine in bf16": replace(SERVER, engine_dtype=BF16),
    "tiny rate": replace(SERVER, engine_dtype=BF16, lr=1e-6),
    "merged": replace(SERVER, lora=True),
    "merged in bf16": replace(SERVER, lora=True, dtype=BF16),
    "merged at a tiny rate": replace(COPY, lora=True, engine_dtype=BF16, lr=1e-5),
    "experts": replace(COPY, experts=True),
    "experts in bf16": replace(COPY, experts=True, engine_dtype=BF16),
    "dropout": Loop(dropout=0.1),
    "imitation": replace(COPY, objective="imitation", sync="never", trainer_temperature=1.0),
    "distillation": Loop(objective="distillation", top_k=5, trainer_temperature=1.0),
    "handed": HIDDEN,
    "handed as lists": replace(HIDDEN, hands_in="lists", engine_dtype=BF16),
    "handed with weights": replace(HIDDEN, hands_in="weights", entropy=0.01),
    "handed with a shard": replace(HIDDEN, hands_in="shard"),
    "handed and seen": replace(SERVER, hands_in="logprobs", top_p=0.8, renormalises=True),
}
FAULTS = {
    "never synced": (replace(COPY, sync="never"), "never synced", "the weights of step 0"),
    "never synced in bf16": (replace(SERVER, sync="never", engine_dtype=BF16, lr=1e-5), "never synced", "step 0"),
    "never synced under gumbel": (replace(COPY, sync="never", draw="gumbel"), "never synced", "step 0"),
    "never synced, binary": (replace(COPY, sync="never", objective="binary"), "never synced", "step 0"),
    "one behind": (replace(SERVER, sync="late"), "behind", "is one step behind"),
    "one behind, merged": (replace(SERVER, sync="late", lora=True, steps=5), "behind", "is one step behind"),
    "left out": (replace(COPY, left_out="blocks.1.mix.0.weight"), "left out", "leaves out blocks.1.mix.0.weight:"),
    "norm left out": (replace(SERVER, left_out="parts.2.0.norm.weight"), "left out", "out blocks.0.norm.weight:"),
    "wrong order": (replace(SERVER, order="kqv"), "misplaced", "holds k.weight, q.weight, v.weight in this order"),
    "wrong order in bf16": (replace(SERVER, order="qvk", dtype=BF16), "misplaced", "q.weight, v.weight, k.weight"),
    "unmerged": (replace(SERVER, lora=True, merges=False), "unmerged", "blocks.0.q.base.weight"),
    "unmerged in bf16": (replace(COPY, lora=True, merges=False, dtype=BF16), "unmerged", "LoRA is not merged"),
    "temperature": (Loop(temperature=0.6, trainer_temperature=1.0), "temperature", "0.6, and the trainer's at 1."),
    "temperature in bf16": (Loop(trainer_temperature=0.9, dtype=BF16), "temperature", "0.8, and the trainer's at 0.9"),
    "temperature in place": (Loop(trainer_temperature=0.7, in_place=True), "temperature", "the trainer's at 0.7."),
    "temperature with entropy": (Loop(trainer_temperature=1.0, entropy=0.01), "temperature", "at temperature 0.8"),
    "top-p": (Loop(top_p=0.8), "top-p", "as little as 0.8 of"),
    "top-p, sorted": (Loop(top_p=0.9, draw="sorted", dtype=BF16), "top-p", "top-p"),
    "top-k": (Loop(top_k=10), "top-k", "the 10 likeliest"),
    "penalty": (Loop(penalty=0.5), "penalty", "repetition penalty"),
    "shift": (Loop(shift=1), "own token", "a shift by one"),
    "shift back": (Loop(shift=-1, dtype=BF16), "token after next", "a shift by one"),
    "mask one early": (Loop(tokens_fault="mask early"), "early", "begins with the prompt's last token"),
    "first token": (Loop(tokens_fault="first token"), "late", "leaves out the first sampled token"),
    "end token": (Loop(tokens_fault="end token"), "end token", "the end token 1 "),
    "trained padding": (Loop(tokens_fault="padding"), "unsampled", "are all 0"),
    "tokenised": (Loop(tokens_fault="tokenised"), "tokenised", "At position 2"),
    "read padding": (Loop(tokens_fault="reads padding"), "padded prompt", "the trainer reads the token 0"),
    "trainer's positions": (Loop(trainer_skips_padding=False), "positions", "left padding"),
    "sampler's positions": (replace(SERVER, sampler_skips_padding=False, dtype=BF16), "positions", "left padding"),
    "routing": (replace(COPY, experts=True, engine_fault="balance"), "routing", "go to other experts"),
    "another epsilon": (replace(COPY, engine_fault="epsilon"), "unexplained", "parity"),
    "wrong order under dropout": (replace(SERVER, order="kqv", dropout=0.1), "contradicted", "k.weight, q.weight"),
    "unheard temperature": (Loop(draw="gumbel", trainer_temperature=1.6, rows=24), "likelihood", "trainer's 1.6"),
    "temperature, then a collapse": (Loop(trainer_temperature=1.0, lr=0.1, steps=30), "temperature", "0.8"),
    "never synced, within a module": (replace(COPY, sync="never", in_module=True), "never synced", "step 0"),
    "never synced, with a bare head": (replace(COPY, sync="never", bare_head=True), "never synced", "step 0"),
    "handed, never synced": (replace(HIDDEN, sync="never"), "drift", "fallen behind"),
    "handed, one behind": (replace(HIDDEN, sync="late", hands_in="weights"), "behind", "is one step behind"),
    "handed, a shard": (replace(HIDDEN, sync="late", hands_in="shard"), "behind", "is one step behind"),
    "handed, stated": (replace(HIDDEN, sync="late", hands_in="step"), "stated", "is one step behind"),
    "handed, raw": (replace(HIDDEN, hands_in="raw"), "temperature", "temperature 1, and the trainer's at 0.8"),
    "handed, shifted": (replace(HIDDEN, hands_in="shifted"), "shifted", "a shift by one"),
    "handed, top-p": (replace(HIDDEN, top_p=0.8), "processed", "top-p"),
    "handed, positions": (replace(HIDDEN, sampler_skips_padding=False), "left padding", "positions"),
}
OF_WEIGHTS = ("never synced", "behind", "left out", "misplaced", "contradicted", "unmerged", "drift", "stated")


def recorded(loop, folder, **options):
    policy, optimizer = new_policy(loop)
    with Recorder(policy, optimizer, Path(folder) / "run", **options) as recorder:
        train(policy, optimizer, loop)
    assert recorder.failure is None
    return open_one(Path(folder) / "run")


def signs(record):
    return [seen["sign"] for seen in record.metadata.observations if seen.get("check") == "rollouts" and seen["code"]]


def codes(record):
    return [finding.code for finding in findings_of(record)]


@pytest.mark.parametrize(
    "name", cases(["merged in bf16", "entropy"], sorted(HEALTHY.keys() - {"merged in bf16", "entropy"}))
)
def test_a_right_loop_is_silent(name, tmp_path):
    record = recorded(HEALTHY[name], tmp_path)
    is_hidden = name == "handed as lists"  # so its engine is a copy that nothing accounts for
    assert (codes(record), [gap["kind"] for gap in record.metadata.unseen]) == ([], ["copy"] * is_hidden)
    account = record.metadata.checked.get("rollouts")
    if name in ("imitation", "distillation"):
        assert account is None
        assert any("is a teacher" in note for note in notes_on(record.metadata)) == (name == "imitation")
    else:
        assert account["tokens"] > 100
        assert account["gap"] == ("not judged" if name == "dropout" else "rounding")


ALWAYS = ["one behind", "wrong order", "top-p", "trainer's positions"]


@pytest.mark.parametrize("name", cases(ALWAYS, sorted(FAULTS.keys() - {*ALWAYS})))
def test_a_fault_is_named_as_what_it_is(name, tmp_path):
    loop, sign, words = FAULTS[name]
    record = recorded(loop, tmp_path)
    (finding,) = findings_of(record)
    assert (signs(record), finding.code) == (
        [sign],
        "rollout-weights-stale" if sign in OF_WEIGHTS else "rollout-differs",
    )
    assert words in finding.message


def test_a_trainer_whose_logits_are_out_of_sight_is_no_proof(tmp_path):
    record = recorded(Loop(bare_head=True, trainer_temperature=1.0, steps=2), tmp_path)
    assert (codes(record), [gap["kind"] for gap in record.metadata.unseen]) == ([], ["rollout"])


def test_a_lag_by_design_is_a_number_and_a_longer_one_a_finding(tmp_path):
    allowed = recorded(replace(SERVER, sync="late"), tmp_path / "late", rollout_lag=1)
    account = allowed.metadata.checked["rollouts"]
    assert (codes(allowed), account["lag"], [step["lag"] for step in account["steps"]]) == ([], 1, [0, 1, 1, 1])
    assert account["causes"]["weights"] > 1000 * account["causes"]["rounding"] > 0
    (finding,) = findings_of(recorded(replace(SERVER, sync="never"), tmp_path / "never", rollout_lag=1))
    assert (finding.code, finding.step) == ("rollout-weights-stale", 3)


def test_the_record_has_the_tokens_and_what_they_were_drawn_with(tmp_path):
    loop = Loop(top_p=0.8, pads_the_finished=False, steps=2)
    policy, optimizer = new_policy(loop)
    with Recorder(policy, optimizer, tmp_path):
        sampled = train(policy, optimizer, loop)
    rows = {(row["step"], row["name"]): row["values"] for row in open_one(tmp_path).of_kind("rollout").to_pylist()}
    for step, (_, tokens, _, logprobs, *_) in enumerate(sampled, 1):
        assert rows[step, "tokens"] == tokens.flatten().tolist()
        assert rows[step, "logprobs"] == pytest.approx(logprobs.flatten().tolist(), abs=1e-5)
        assert (rows[step, "lengths"], rows[step, "weights_step"]) == ([10] * 12, [step - 1])


def test_the_gap_is_the_one_that_the_script_itself_would_compute(tmp_path):
    loop = Loop(trainer_temperature=1.0, steps=1)
    policy, optimizer = new_policy(loop)
    first = copy.deepcopy(policy).double()
    with Recorder(policy, optimizer, tmp_path):
        ((prompts, tokens, kept, drawn, _, advantages),) = train(policy, optimizer, loop)
    scored = logits_of(first, prompts, tokens, kept, loop).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    worst = open_one(tmp_path).metadata.checked["rollouts"]["worst"]
    gaps = [abs(token["trainer"] - token["sampler"]) for token in worst]
    assert gaps[:2] == pytest.approx(
        (scored - drawn)[kept & (advantages != 0)[:, None]].abs().topk(2).values.tolist(), abs=1e-4
    )


@pytest.mark.parametrize("name", cases(["experts in bf16"], ["in place", "gumbel", "merged", "dropout"]))
def test_watching_changes_no_bit(name, tmp_path):
    weights = []
    for folder in (None, tmp_path):
        policy, optimizer = new_policy(HEALTHY[name])
        with Recorder(policy, optimizer, folder):
            train(policy, optimizer, HEALTHY[name])
        weights.append([digest(tensor) for tensor in (*policy.parameters(), torch.get_rng_state())])
    assert weights[0] == weights[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*HEALTHY, *FAULTS])
def test_on_a_gpu(name, tmp_path):
    loop, sign = FAULTS[name][:2] if name in FAULTS else (HEALTHY[name], None)
    assert signs(recorded(replace(loop, device="cuda"), tmp_path)) == [sign] * bool(sign)
