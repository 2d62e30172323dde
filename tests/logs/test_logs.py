"""Alignment logs."""

import hashlib
import struct

import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.logs.formats import alignment_log
from accuracy_kit.profile import loading
from program import ROOT, SMOKE_BASELINE, codes, judge, kit, report
from text_variants import STRAYS, VARIANTS


def md5(*values):
    return hashlib.md5(struct.pack(f"<{len(values)}f", *values)).hexdigest()


def lines(rank, count=6, changed=None, shape="[1, 3]", by=0.5):
    for position in range(count):
        loss = rank + position + by * (position == changed)
        yield f"per_token_loss: rank={rank} shape={shape} md5={md5(loss, 2, 3)}\n"
        yield f"final_loss: rank={rank} val={loss:.20f} md5={md5(loss)}\n"


def log(path, **of_rank_one):
    path.write_text("".join(["starting\n", *lines(0, of_rank_one.get("count", 6)), *lines(1, **of_rank_one)]))
    return path


def test_logs_compare_by_rank_step_micro_batch_and_shape(tmp_path):
    reference = log(tmp_path / "a")
    result = report("compare", log(tmp_path / "b", changed=3), "a", "--micro-batches", 2, cwd=tmp_path, expect=1)
    assert result["first"] == {"step": 2, "kind": "token_loss", "name": "micro_batch.1", "rank": 1}
    assert (result["compared"], result["first_loss"]["run"]) == ({"steps": 3, "records": 24}, 4.5)
    assert judge(log(tmp_path / "c", shape="[3, 1]"), reference)["verdict"] == "diverged"
    assert judge(tmp_path / "b", reference, atol=1)["verdict"] == "diverged"  # the tokens have only a digest
    assert judge(tmp_path / "b", reference, atol=1, only=["loss"])["verdict"] == "within_tolerance"
    (tmp_path / "edited").write_text(reference.read_text().replace("val=6.0", "val=7.0"))
    assert judge(tmp_path / "edited", reference)["verdict"] == "diverged"
    assert codes(judge(log(tmp_path / "d", changed=0, by=float("nan")), tmp_path / "d")) == ["non-finite"]


def test_interleaving_folders_and_joined_lines_change_nothing(tmp_path):
    joined = "".join(f"{b.strip()}{a}" for a, b in zip(lines(0), lines(1), strict=True))
    (tmp_path / "joined").write_text(joined)
    (tmp_path / "folder").mkdir()
    for name, rank in (("workerlog.0", 0), ("copy.log", 0), ("1.out", 1)):
        (tmp_path / "folder" / name).write_text("".join(lines(rank)))
    for other in ("joined", "folder"):
        assert judge(tmp_path / other, log(tmp_path / "a"))["verdict"] == "identical"
    (tmp_path / "folder" / "copy.log").write_text("".join(lines(0, changed=1)))
    with pytest.raises(AccuracyKitError, match="both have lines of rank 0"):
        judge(tmp_path / "folder", tmp_path / "a")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logs_as_people_save_them(variant, tmp_path):
    (tmp_path / "messy").write_bytes(VARIANTS[variant](log(tmp_path / "a").read_text()))
    if variant == "utf-16 without a mark":
        with pytest.raises(AccuracyKitError, match=r"UTF-16 without a byte-order mark.*save it as UTF-8"):
            judge(tmp_path / "messy", tmp_path / "a")
    else:
        result = judge(tmp_path / "messy", tmp_path / "a")
        assert (result["verdict"], result["compared"]["records"]) == ("identical", 24)


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("before", [b"val=1.0", b"md5=" + md5(0).encode()[:9]])
def test_a_stray_byte_in_a_value_or_a_hash_gives_no_verdict(stray, before, tmp_path):
    (tmp_path / "b").write_bytes(log(tmp_path / "a").read_bytes().replace(before, before + stray, 1))
    with pytest.raises(AccuracyKitError, match=r"b, line \d"):
        judge(tmp_path / "b", tmp_path / "a")


def test_nor_does_one_hide_a_line(tmp_path):
    (tmp_path / "b").write_bytes(log(tmp_path / "a").read_bytes().replace(b"per_token", b"per_t\xffoken"))
    with pytest.raises(AccuracyKitError, match=r"line 2: .* invalid or control byte"):
        judge(tmp_path / "b", tmp_path / "b")


def test_a_profile_s_strings_are_kept_as_written(tmp_path):
    script = "[rank0]: one\n12:30:00 two\n0: three\n"
    (tmp_path / "own.toml").write_text(f"command = ['echo', '''\n{script}''']\n")
    assert list(loading.load(tmp_path / "own.toml", {}).command) == ["echo", script]


@pytest.mark.parametrize("variant", VARIANTS)
def test_profiles_as_editors_save_them_but_not_as_logs_print_them(variant, tmp_path):
    remedies = dict.fromkeys(["colours", "rank prefixes", "timestamps", "header"], "pasted from a log")
    remedies |= dict.fromkeys(["stray bytes", "stray bytes in a header", "utf-16 without a mark"], "Save it as UTF-8")
    remedies["carriage returns"] = "Correct the file"
    profile = ROOT / "profiles" / "smoke.toml"
    (tmp_path / "messy.toml").write_bytes(VARIANTS[variant](profile.read_text()))
    if variant in remedies:
        with pytest.raises(AccuracyKitError, match=f"line 1.*{remedies[variant]}"):
            loading.load(tmp_path / "messy.toml", {})
    else:
        assert loading.load(tmp_path / "messy.toml", {}) == loading.load(profile, {})


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (lambda text: text, {"steps": 7}, "is shorter"),
        (lambda text: text, {"micro_batches": 4}, "no multiple"),
        (lambda text: text[:-10], {}, "rank 1 has 5 final_loss lines"),
        (lambda text: text + "per_token_loss: rank=0 sha", {}, "cut short in line 26"),
        (lambda text: text + "per_token_loss: ra", {}, "cut short in line 26"),
        (lambda text: text.replace("final_loss: rank=1", ""), {"steps": 1}, "rank 1 has 0 final_loss lines"),
        (lambda text: text.replace("shape=", "other output\nshape=", 1), {}, "line 2"),
    ],
)
def test_logs_that_are_damaged_alike_give_no_verdict(damage, options, cause, tmp_path):
    (tmp_path / "cut").write_text(damage(log(tmp_path / "a").read_text()))
    with pytest.raises(AccuracyKitError, match=cause):
        judge(tmp_path / "cut", tmp_path / "cut", **options)


def test_the_whole_steps_of_a_cut_log_can_be_asked_for_but_not_a_missing_rank(tmp_path):
    (tmp_path / "cut").write_text(log(tmp_path / "a").read_text()[:-10])
    assert judge(tmp_path / "cut", tmp_path / "a", steps=5)["verdict"] == "identical"
    (tmp_path / "alone").write_text("".join(lines(0)))
    with pytest.raises(AccuracyKitError, match="1 and 2 ranks"):
        judge(tmp_path / "alone", tmp_path / "a")


def test_a_run_s_log_has_the_md5_of_its_losses(baseline, smoke, tmp_path):
    written = smoke.path.with_name("alignment.log")
    tokens = [row for row in baseline.of_kind("token_loss").to_pylist() if row["step"] == 1]
    loss = baseline.of_kind("loss")["value"][0].as_py()
    assert written.read_text().splitlines()[:2] == [
        f"per_token_loss: rank=0 shape=[{len(tokens)}, {len(tokens[0]['values'])}] "
        f"md5={md5(*(value for row in tokens for value in row['values']))}",
        f"final_loss: rank=0 val={loss:.20f} md5={md5(loss)}",
    ]
    assert judge(SMOKE_BASELINE, written)["compared"] == {"steps": 10, "records": 20}
    (tmp_path / "other").write_text("".join(alignment_log.lines_of(baseline)).replace(md5(loss), md5(0)))
    assert judge(SMOKE_BASELINE, tmp_path / "other")["first"]["kind"] == "loss"
    kit("bless", written, "--name", "theirs", "--reason", "Theirs", cwd=tmp_path)
    kit("compare", written, "--name", "theirs", cwd=tmp_path)
    kit("compare", "other", "--name", "theirs", cwd=tmp_path, expect=1)
