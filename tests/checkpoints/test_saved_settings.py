"""In a Lightning or Trainer checkpoint, paths and times do not count, and settings are shown with both values."""

import argparse
import enum
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store
from program import answer, judge, status_of

TOKEN = "hf_" + "a1" * 17


def changes(result, field="settings"):
    return {change["key"]: (change["reference"], change["run"]) for change in result[field]}


def fit_lightning(folder, scale=1.0, **parameters):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, Timer

    class Model(lightning.LightningModule):
        def __init__(self, act="relu", dropout=0.0, hub_token=None, output_dir=None):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch, index):
            loss = self.layer(batch).square().mean()
            self.log("score", loss * (scale if self.current_epoch == 1 else 1.0))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    torch.manual_seed(0)
    callbacks = [ModelCheckpoint(folder, monitor="score", save_top_k=3, save_last=True), Timer()]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet)
    trainer.fit(Model(output_dir=str(folder), **parameters), torch.utils.data.DataLoader(torch.ones(1, 2)))


def fit_trainer(folder, alpha=8, **arguments):
    import peft
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8)
    lora = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (2, 8))]
    arguments |= {"max_steps": 2, "logging_steps": 1, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    arguments |= {"run_name": folder.name, "load_best_model_at_end": True, "use_cpu": True}
    arguments |= {"report_to": ["tensorboard"]}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(str(folder), **arguments), train_dataset=data, eval_dataset=data
    )
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_model()
    trainer.save_state()
    trainer.create_model_card()


def fit_all(folder):
    """It runs in a process of its own, since both libraries change global state."""
    fit_lightning(folder / "lightning")
    fit_lightning(folder / "lightning_again", hub_token=TOKEN)
    fit_lightning(folder / "lightning_settings", act="gelu", dropout=0.1)
    fit_lightning(folder / "lightning_score", scale=1.0001)
    fit_trainer(folder / "trainer", hub_token=TOKEN)
    fit_trainer(folder / "trainer_again")
    fit_trainer(folder / "trainer_settings", alpha=16, lr_scheduler_type="constant")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    script = f"import pathlib, test_saved_settings as t; t.fit_all(pathlib.Path({str(folder)!r}))"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=280)
    return folder


@pytest.mark.sweep
def test_lightning(saves):
    def against_first(name):
        return judge(saves / name / "last.ckpt", saves / "lightning" / "last.ckpt")

    again = against_first("lightning_again")
    assert again["verdict"] == "identical"
    for name in ("ModelCheckpoint.dirpath", "best_model_path", "Timer.time_elapsed.train", "output_dir"):
        assert name in again["notes"][0]
    assert changes(against_first("lightning_settings")) == {
        "hyper_parameters.act": ("relu", "gelu"),
        "hyper_parameters.dropout": (0.0, 0.1),
    }
    score = against_first("lightning_score")
    assert (score["first"]["name"][-15:], score["differing"]["records"]) == ("best_k_models.1", 1)


@pytest.mark.sweep
def test_a_trainer(saves, tmp_path):
    where = ("--name", "trainer", "--baselines", tmp_path)
    assert status_of("bless", saves / "trainer", "--reason", "A test", *where) == 0
    assert TOKEN not in str(store.read(tmp_path / "trainer" / "checkpoint.parquet").metadata)
    for reference in ([saves / "trainer"], where):
        again = answer("compare", saves / "trainer_again", *reference)
        for name in ("output_dir", "run_name", "best_model_checkpoint", "eval_runtime", "train_runtime"):
            assert name in again["notes"][0]
        other = changes(answer("compare", saves / "trainer_settings", *reference, expect=1))
        assert other["adapter_config.json:lora_alpha"] == (8, 16)
        assert other["training_args.bin:lr_scheduler_type"] == ("linear", "constant")
    last = judge(saves / "trainer_settings" / "checkpoint-2", saves / "trainer" / "checkpoint-2")
    assert changes(last, "values")["trainer_state.json:log_history.learning_rate at step 2"] == (2.5e-5, 5e-5)


class Norm(enum.Enum):
    rms = "rms"
    layer = "layer"


def omegaconf(**settings):
    return pytest.importorskip("omegaconf").OmegaConf.create(settings)


def ckpt(path, parameters=None, **rest):
    torch.save({"state_dict": {"w": torch.ones(2)}, "hyper_parameters": parameters or {}, **rest}, path)
    return path


@pytest.mark.parametrize("holder", [dict, argparse.Namespace, omegaconf])
@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"output_dir": "/b", "run_name": "b", "trainer": {"default_root_dir": Path("/b")}, "api_key": "b"}, None),
        ({"act": "gelu"}, ("act", "relu", "gelu")),
        ({"norm": Norm.layer}, ("norm", "rms", "layer")),
        ({"data_dir": Path("/data/books")}, ("data_dir", "/data/web", "/data/books")),
        ({"teacher": {"run_name": "b"}}, ("teacher.run_name", "a", "b")),
        ({"drop_path": 0.2}, ("drop_path", 0.1, 0.2)),
        ({"max_time": 61}, ("max_time", 60, 61)),
        ({"log_dir": 2}, ("log_dir", 1, 2)),
        ({"seed": 2**60 + 1}, ("seed", 2**60, 2**60 + 1)),
        ({"image_token": "<b>"}, ("image_token", "<secret>", "<secret>")),
    ],
)
def test_only_the_places_that_a_run_writes_to_are_excused(holder, change, shown, tmp_path):
    settings = {"output_dir": "/a", "run_name": "a", "trainer": {"default_root_dir": Path("/a")}, "api_key": "a"}
    settings |= {"act": "relu", "norm": Norm.rms, "data_dir": Path("/data/web"), "teacher": {"run_name": "a"}}
    settings |= {"drop_path": 0.1, "max_time": 60, "log_dir": 1, "seed": 2**60, "image_token": "<a>"}
    result = judge(ckpt(tmp_path / "b", holder(**settings | change)), ckpt(tmp_path / "a", holder(**settings)))
    assert result["verdict"] == ("diverged" if shown else "identical")
    assert changes(result) == ({f"hyper_parameters.{shown[0]}": shown[1:]} if shown else {})


def test_a_callback_s_scores_count_though_their_paths_do_not(tmp_path):
    def saved(name, worst=2.0, **state):
        scores = {f"/{name}/1.ckpt": torch.tensor(worst), f"/{name}/2.ckpt": torch.tensor(1.0)}
        saver = {"dirpath": f"/{name}", "best_k_models": scores}
        timer = {"time_elapsed": {"train": float(len(name))}}
        return ckpt(tmp_path / name, callbacks={"ModelCheckpoint": saver, "Timer": timer, "Own": state})

    assert judge(saved("again"), saved("a"))["verdict"] == "identical"
    assert judge(saved("worse", 3.0), saved("a"))["tensors"][0]["run"] == 3.0
    assert changes(judge(saved("b", dirpath="/b"), saved("a", dirpath="/a")), "values") == {
        "callbacks.Own.dirpath": ("/a", "/b")
    }


def trainer_folder(folder, losses=(2.0, 1.5), config=None, **arguments):
    folder.mkdir()
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    history = [{"step": step, "loss": loss, "eval_runtime": len(folder.name)} for step, loss in enumerate(losses, 1)]
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 2, "log_history": history}))
    (folder / "config.json").write_text(json.dumps(config or {}))
    torch.save(argparse.Namespace(logging_dir=str(folder), **arguments), folder / "training_args.bin")
    return folder


def test_a_trainer_s_own_files_count(tmp_path):
    first = trainer_folder(tmp_path / "a", seed=1)
    assert judge(trainer_folder(tmp_path / "again", seed=1, hub_token=TOKEN), first)["verdict"] == "identical"
    other = trainer_folder(tmp_path / "b", seed=2, bf16=True)
    assert changes(judge(other, first)) == {"training_args.bin:seed": (1, 2), "training_args.bin:bf16": (None, True)}
    assert judge(other, first, ignore=["training_args.bin:*"])["verdict"] == "identical"
    for name, losses, values in (("c", (2.0, 1.25), (1.5, 1.25)), ("d", (2.0,), (1.5, None))):
        result = judge(trainer_folder(tmp_path / name, losses, seed=1), first)
        assert changes(result, "values") == {"trainer_state.json:log_history.loss at step 2": values}
    cut = shutil.copytree(first, tmp_path / "cut") / "trainer_state.json"
    cut.write_bytes(cut.read_bytes()[:-9])
    assert judge(cut.parent, first)["verdict"] == "diverged"


def test_a_config_s_base_model_and_a_choice_that_is_named_like_a_path_count(tmp_path):
    first = trainer_folder(tmp_path / "a", config={"base_model_name_or_path": "org/a", "scan_dir": "forward"})
    moved = trainer_folder(tmp_path / "b", config={"base_model_name_or_path": "org/b", "scan_dir": "both"})
    assert changes(judge(moved, first)) == {
        "config.json:base_model_name_or_path": ("org/a", "org/b"),
        "config.json:scan_dir": ("forward", "both"),
    }


def test_the_text_of_any_object_counts_and_its_credentials_stay_behind(tmp_path, capsys):
    def saved(name, norm=Norm.rms):
        secrets = {"wandb_api_key": f"{name}-sesame", "db_password": f"{name}-sesame", "token": f"{norm}-sesame"}
        return ckpt(tmp_path / name, args=argparse.Namespace(norm=norm, output_dir=tmp_path / name, **secrets))

    assert judge(saved("again"), saved("a"))["verdict"] == "identical"
    assert changes(judge(saved("b", Norm.layer), saved("a"))) == {
        "args.norm": ("rms", "layer"),
        "args.token": ("<secret>", "<secret>"),
    }
    assert status_of("bless", saved("a"), "--reason", "A test", "--name", "a", "--baselines", tmp_path / "kept") == 0
    assert "sesame" not in f"{store.read(tmp_path / 'kept/a/checkpoint.parquet').metadata} {capsys.readouterr()}"


def test_no_secret_is_printed_or_stored(tmp_path, capsys):
    def saved(name):
        secrets = {"hub_token": f"{name}-sesame", "mirror": f"https://me:{name}-sesame@host/", "note": TOKEN + name}
        secrets |= {"credentials": {"store": f"{name}-sesame"}, "password": 8675309}
        return ckpt(tmp_path / name, secrets | {"unmarked": f"{name}-word", "optimizer": f"lion{name}"})

    where, page = ("--name", "a", "--baselines", tmp_path / "baselines"), tmp_path / "page.html"
    assert status_of("bless", saved("a"), "--reason", "A test", *where) == 0
    for reference in ([saved("a")], where):
        for form in ("text", "json", "markdown"):
            assert status_of("compare", saved("b"), *reference, "--format", form, "--html", page) == 1
    assert status_of("show", saved("a")) == status_of("show", saved("a"), "--format", "json") == 0
    baseline = store.read(tmp_path / "baselines" / "a" / "checkpoint.parquet")
    stored, printed = f"{baseline.metadata} {baseline.rows.to_pylist()}", capsys.readouterr().out
    for secret in ("sesame", TOKEN, "8675309"):
        assert secret not in stored + printed + page.read_text()
    assert "a-word" not in stored
    assert "hyper_parameters.unmarked: <not kept> -> b-word" in printed
    assert changes(judge(saved("b"), baseline.path))["hyper_parameters.optimizer"] == ("liona", "lionb")
    digests = [open_one(saved(name)).plain_rows.to_pylist()[0]["digest"] for name in "ab"]
    assert digests[0] == digests[1], "the token's digest would let a guess be checked"


def test_of_a_long_text_the_report_shows_where_it_differs(tmp_path, capsys):
    first, second = (ckpt(tmp_path / word, {"template": f"{'x ' * 900}{word}{' y' * 900}"}) for word in ("old", "new"))
    assert status_of("compare", second, first) == 1
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("x old y", "x new y", "no tensor differs"))
    assert len(printed) < 2000


def test_the_class_of_a_hyperparameter_counts(tmp_path):
    losses = torch.nn.MSELoss(), torch.nn.MSELoss(), torch.nn.L1Loss()
    first, same, other = (ckpt(tmp_path / str(at), {"criterion": loss}) for at, loss in enumerate(losses))
    assert judge(same, first)["verdict"] == "identical"
    assert [change[1].rpartition(".")[2] for change in changes(judge(other, first)).values()] == ["L1Loss"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"rank_pattern": {"_orig_mod.q": 8}}, {"rank_pattern": {"_orig_mod.q": 64}}),
        ({"label2id": {"_pad": 0}}, {"label2id": {"_pad": 5}}),
        ({"drop_path": "0.1"}, {"drop_path": "0.3"}),
        ({"_num_labels": 2}, {"_num_labels": 3}),
        ({"sliding_window": None, "n": 1}, {"n": 1}),
        ({"data_version": "1.2.0"}, {"data_version": "1.3.0"}),
        ({"base_model_name_or_path": None}, {"base_model_name_or_path": "org/b"}),
    ],
)
def test_a_difference_in_a_config_counts(before, after, tmp_path):
    result = judge(trainer_folder(tmp_path / "b", config=after), trainer_folder(tmp_path / "a", config=before))
    ((reference, run),) = changes(result).values()
    assert (result["verdict"], reference != run) == ("diverged", True)
