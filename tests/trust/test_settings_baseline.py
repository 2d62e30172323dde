"""A checkpoint's baseline from before all settings were read is checked as it was made."""

import hashlib
from pathlib import Path

import settings_saves
from program import judge

BASELINE = Path(__file__).parent / "format_2" / "settings.parquet"
SHA256 = "64537b85532a344ae8aff9730571edb0527c65b1854aee04326b16f5c60369c7"
TEXTS_SHA256 = "fe274d200329667fe2e7e38200851ef2ffee9c1310485b1d43ba4904c5d8d42e"


def test_it_still_passes_and_says_what_it_lacks(tmp_path):
    assert hashlib.sha256(BASELINE.read_bytes()).hexdigest() == SHA256, "never make this file anew"
    folder = settings_saves.save(tmp_path / "same")
    for result in (judge(folder, BASELINE), judge(BASELINE, folder)):
        assert result["verdict"] == "identical"
        lacking = " ".join(note for note in result["notes"] if "Bless again" in note)
        assert all(name in lacking for name in ("training_args.bin", "trainer_state.json", "scan_dir", "model.norm"))


def test_it_still_fails(tmp_path):
    assert judge(settings_saves.save(tmp_path / "weight", weight=2.0), BASELINE)["first"]["name"] == "w"
    assert judge(settings_saves.save(tmp_path / "settings", alpha=16, act="gelu"), BASELINE)["settings"] == [
        {"key": "adapter_config.json:lora_alpha", "reference": 8, "run": 16},
        {"key": "last.ckpt:hyper_parameters.act", "reference": "<not kept>", "run": "gelu"},
    ]


def test_so_does_one_with_all_the_settings_that_format_2_had(tmp_path):
    baseline = BASELINE.with_name("texts.parquet")
    assert hashlib.sha256(baseline.read_bytes()).hexdigest() == TEXTS_SHA256, "never make this file anew"
    folder = settings_saves.save(tmp_path / "same")
    (folder / "tokenizer.json").write_text("{}")
    result = judge(folder, baseline)
    left_out = {omission["what"]: omission["run"] for omission in result["coverage"]["left_out"]}
    # The tokenizer, the base model and the class of the arguments.
    assert (result["verdict"], left_out["what an earlier release did not read"]) == ("identical", 3)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace("forward", "both"))
    assert judge(folder, baseline)["first"]["name"] == "adapter_config.json:scan_dir"
    config.unlink()
    assert judge(folder, baseline)["verdict"] == "diverged"
