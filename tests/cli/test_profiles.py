import pytest

from accuracy_kit.errors import ProfileError
from accuracy_kit.profile import files, loading
from accuracy_kit.records import store
from training import profile_of


@pytest.mark.parametrize("name", sorted(path.stem for path in files.PROFILES.glob("*.toml")))
def test_each_bundled_baseline_was_made_from_its_profile(name):
    blessed = store.read(files.BASELINES / name / "portable.parquet").metadata.profile
    assert profile_of(name) == type(profile_of(name)).model_validate(blessed)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["optimizer.lr"], "has no value"),
        (["optimizer.clip_gard=1"], "Did you mean optimizer.clip_grad?"),
        (["ranks=2"], "Did you mean parallel.ranks?"),
        (["optimizer.clip_grad=-1"], "optimizer.clip_grad = -1 .* greater than or equal to 0"),
        (["optimizer.clip_grad=nan"], "finite"),
        (["steps=2.5"], "valid integer"),
        (["accuracy_mode=no"], "valid boolean"),
        (["parallel.sharding=zero4"], "'none', 'zero1'"),
        (["model.top_k=9"], "more than model.experts = 8"),
        (["parallel.ranks=6", "parallel.tp=2", "parallel.gtp=2"], "6 does not divide by tp x gtp = 2 x 2 = 4"),
        (["parallel.ranks=4", "parallel.ep=4", "parallel.etp=2"], "etp x ep x egtp = 2 x 4 x 1 = 8"),
        (["parallel.ranks=3", "parallel.tp=3"], "model.heads = 4 does not divide by tp = 3"),
        (["parallel.ranks=3", "parallel.ep=3"], "model.experts = 8 does not divide by ep = 3"),
        (["parallel.ranks=3", "parallel.etp=3"], "expert_hidden = 40 does not divide by etp = 3"),
        (["parallel.nodes=2"], "parallel.ep = 1 does not divide by nodes = 2"),
        (["parallel.ranks=2", "parallel.replicas=2"], "needs an outer axis"),
        (["parallel.ranks=3", "parallel.sharding=hsdp", "parallel.replicas=2"], "= 3 does not divide by replicas = 2"),
    ],
)
def test_bad_overrides(assignments, message):
    with pytest.raises(ProfileError, match=message):
        profile_of("invariant", *assignments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = ", "not valid TOML"),
        ("[model]\nlayer = 3", "unknown key model.layer .* Did you mean model.layers?"),
        ("[optimiser]\nlr = 1", "unknown key optimiser"),
        ("model = 3", "must be a table"),
        ('steps = "10"', "valid integer"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "profile.toml").write_text(text)
    with pytest.raises(ProfileError, match=message):
        loading.load(tmp_path / "profile.toml", {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    text = (files.PROFILES / "smoke.toml").read_text().replace("\n", "\r\n")
    (tmp_path / "profile.toml").write_bytes(text.encode(encoding))
    assert loading.load(tmp_path / "profile.toml", {}) == profile_of("smoke")


def test_text_values_need_no_quotes():
    profile = profile_of("smoke", "data.path=2024", "components.norm=a.b:c", "model.dtype=float32", "optimizer.lr=1e-3")
    assert (profile.data.path, profile.components.norm, profile.optimizer.lr) == ("2024", "a.b:c", 0.001)
