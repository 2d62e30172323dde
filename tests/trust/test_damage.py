"""No damage to a good record's content ever exits 0, and no input gives a traceback."""

import json
import math
import shutil
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import sweeps
from accuracy_kit import Recorder, verdicts
from accuracy_kit.compare import alignment
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.logs.formats import alignment_log
from accuracy_kit.profile import loading
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import limits, merge, store
from accuracy_kit.records.schema import FORMAT_VERSION, SCHEMA
from program import ROOT, SMOKE_BASELINE, kit, status_of, variant


@pytest.fixture(scope="module")
def good(baseline, tmp_path_factory):
    """Two steps of a real run, with rows of single ranks among them."""

    def shorten(rows):
        kept = [row for row in rows if row["step"] <= 2 and "experts" not in row["name"]]
        kept = [row | {"counted": None} for row in kept]
        return [row | {"rank": index % 4} if row["kind"] == "input" else row for index, row in enumerate(kept)]

    record = variant(baseline, tmp_path_factory.mktemp("damage") / "good", shorten, steps=2)
    assert status_of("compare", record.path, shutil.copy(record.path, record.path.with_name("copy.parquet"))) == 0
    return record


def flipped(value, bit):
    if isinstance(value, list):
        return [flipped(value[0], 29 + bit % 20 if isinstance(value[0], float) else bit), *value[1:]] if value else [1]
    if isinstance(value, float):
        return struct.unpack("d", struct.pack("Q", struct.unpack("Q", struct.pack("d", value))[0] ^ 1 << bit % 52))[0]
    if isinstance(value, str):
        place = bit % len(value)
        return value[:place] + chr(ord(value[place]) ^ 1) + value[place + 1 :]
    return not value if isinstance(value, bool) else value ^ 1 << bit % 16


@st.composite
def damages(draw, rows, columns):
    index = draw(st.integers(0, len(rows) - 1))
    row, others = rows[index], rows[:index] + rows[index + 1 :]
    column = draw(st.sampled_from([name for name in columns if row[name] is not None]))
    step, rank = draw(st.integers(0, 2)), draw(st.integers(0, 3))
    changed = [*rows[:index], row | {column: flipped(row[column], draw(st.integers(0, 63)))}, *rows[index + 1 :]]
    ways = {
        "dropped": others,
        "doubled": [*rows[: index + 1], *rows[index:]],
        "renamed": [*others, row | {"name": f"module.{row['name']}"}],
        "step": [row for row in rows if row["step"] != step],
        "rank": [row for row in rows if row["rank"] != rank],
        "cut": rows[:index],
    }
    return ways.get(draw(st.sampled_from([*ways, "bit", "bit", "bit"])), changed)


@settings(max_examples=120)
@given(data=st.data(), swap=st.booleans())
def test_an_edited_record_gives_no_verdict(good, data, swap):
    table = pa.Table.from_pylist(data.draw(damages(good.rows.to_pylist(), SCHEMA.names)), SCHEMA)
    bad = good.path.with_name("bad.parquet")
    pq.write_table(table.replace_schema_metadata(pq.read_schema(good.path).metadata), bad)
    assert status_of("compare", *[bad, good.path][:: -1 if swap else 1]) == 2


@settings(max_examples=120)
@given(data=st.data(), swap=st.booleans())
def test_nor_does_one_pass_that_was_sealed_after_its_damage(good, data, swap):
    rows = data.draw(damages(good.rows.to_pylist(), ["step", "kind", "name", "rank", "digest", "value"]))
    shutil.rmtree(good.path.parent / "bad", ignore_errors=True)
    bad = variant(good, good.path.parent / "bad", lambda _: rows)
    assert status_of("compare", *[bad.path, good.path][:: -1 if swap else 1]) in (1, 2)


@pytest.mark.parametrize("key", [None, "format_version", "name", "finished", "steps", "profile"])
@pytest.mark.parametrize("value", [None, FORMAT_VERSION + 1])
def test_missing_metadata_and_a_newer_format_give_no_verdict(good, key, value, tmp_path, capsys):
    table = pq.read_table(good.path)
    fields = {name: item for name, item in json.loads(table.schema.metadata[b"accuracy_kit"]).items() if name != key}
    text = json.dumps(fields | ({key: value} if value else {}))
    pq.write_table(
        table.replace_schema_metadata({**table.schema.metadata, b"accuracy_kit": text} if key else {}), tmp_path / "bad"
    )
    assert status_of("compare", tmp_path / "bad", good.path) == 2
    message = capsys.readouterr().err
    assert "unexpected" not in message
    assert ("Upgrade" in message) == ((key, value) == ("format_version", FORMAT_VERSION + 1))


@pytest.fixture(scope="module")
def samples(good, tmp_path_factory):
    """A small file for each reader, and what to open for it."""
    folder = tmp_path_factory.mktemp("fuzz")
    state = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor([True])}
    (folder / "sharded").mkdir()
    save_file(state, folder / "sharded" / "a.safetensors")
    (folder / "sharded" / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(state, "a.safetensors")})
    )
    torch.save(state | {"epoch": 3}, folder / "saved")
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.save(state | {"epoch": 3}, checkpoint_id=folder / "dcp", no_dist=True)
    (folder / "log").write_text("".join(alignment_log.lines_of(good)))
    (folder / "losses").write_text("# step loss\n1 8.049097061157227\n2 7.5\n")
    (folder / "megatron.log").write_text(
        "".join(
            f"iteration {step}/ 9 | lm loss: 7.812300E+00 | grad norm: 1.127 | number of skipped iterations: 0 | "
            "number of nan iterations: 0 |\n"
            for step in (1, 4, 8)
        )
    )
    # A root in Megatron's layout, with each kind of entry that its reader rearranges.
    stacked = {"decoder.layers.weight": torch.ones(1, 2), "rng_state/shard_0_1": {1}}
    bucket = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_0.bucket_idx_0.param"
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.save(stacked | {bucket: torch.ones(3)}, checkpoint_id=folder / "saves" / "release", no_dist=True)
    (folder / "saves" / "release" / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (folder / "saves" / "latest_checkpointed_iteration.txt").write_text("release")
    (folder / "golden").write_text(
        '{"lm loss": {"start_step": 0, "end_step": 10, "step_interval": 5, "values": [1.5, "nan"]}}'
    )
    shutil.copy(good.path, folder / "record")
    shutil.make_archive(folder / "runs", "zip", good.path.parent, store.FILE_NAME)
    shutil.copy(ROOT / "profiles" / "smoke.toml", folder / "profile")
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, "finish_once", lambda *_: None)  # as if it was killed before the merge
        with Recorder(model, optimizer, folder / "run"):
            model(torch.ones(1)).backward()
            optimizer.step()
    return folder


FILES = "record runs.zip log losses golden profile saved dcp/.metadata dcp/__0_0.distcp run/parts/rank-0.jsonl"
FILES += " sharded/a.safetensors sharded/model.safetensors.index.json"
FILES += " megatron.log saves/latest_checkpointed_iteration.txt saves/release/.metadata saves/release/metadata.json"
PIECES = st.one_of(
    st.binary(max_size=3), st.sampled_from([b"-1", b"9" * 30, b"1e999", b"null", b"[", b'"', b"\n", b"{}"])
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES.split())
@pytest.mark.parametrize("examples", sweeps.cases([100], long=[400]))
def test_a_fuzzed_file_is_read_or_refused_clearly(good, samples, name, examples):
    @settings(max_examples=examples)
    @given(data=st.data())
    def fuzz(data):
        open_damaged(good, samples, name, data)

    fuzz()


def open_damaged(good, samples, name, data):
    original = content = (samples / name).read_bytes()
    for _ in range(data.draw(st.integers(1, 3))):
        place, piece = data.draw(st.integers(0, len(content))), data.draw(PIECES)
        content = (
            content[:place] + piece + content[place + data.draw(st.sampled_from([len(piece)] * 3 + [0, 1, 10**6])) :]
        )
    # A new file, since an earlier reading may still map the old one.
    (samples / name).unlink()
    (samples / name).write_bytes(content)
    try:
        if name == "profile":
            assert loading.load(samples / name, {}).steps >= 1
        else:
            record = open_one(samples / name.partition("/")[0])
            assert verdicts.compare(record, record).tally.paired
            if name in ("record", "runs.zip"):
                assert record.rows.equals(good.rows)
    except AccuracyKitError as error:
        assert ". " in str(error) or "not valid" in str(error)  # noqa: PT017 - a cause, and then a remedy
    finally:
        (samples / name).unlink()
        (samples / name).write_bytes(original)


def test_an_unexpected_error_exits_2_even_in_an_import(monkeypatch, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('a broken install')")
    result = kit("show", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}, expect=2, unexpected=True)
    assert "a broken install" in result.stderr
    monkeypatch.setattr(alignment, "Differences", lambda *_: math.sqrt(-1))
    assert status_of("compare", SMOKE_BASELINE, SMOKE_BASELINE) == 2


def nested(depth):
    return torch.ones(1) if not depth else {"a": nested(depth - 1)}


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save(nested(limits.NESTING + 1), path), "nested more than 100"),
        (lambda path: path.write_text('{"a":' * 100_000), "not valid JSON"),
        (lambda path: path.write_text("x" * limits.LINE_CHARACTERS), "which is the limit"),
        (lambda path: (path.write_text('{"a": 1}\n' * 30), path.open("a").truncate(limits.JSON_BYTES + 1)), "limit"),
    ],
)
def test_inputs_beyond_the_limits_are_refused(write, cause, tmp_path):
    write(tmp_path / "huge")
    with pytest.raises(AccuracyKitError, match=cause):
        open_one(tmp_path / "huge")


def test_so_are_profiles_and_ranks(tmp_path):
    (tmp_path / "huge.toml").write_text("#\n" * limits.PROFILE_BYTES)
    for path, overrides, cause in ((tmp_path / "huge.toml", {}, "limit"), (None, {"parallel.ranks": 5000}, "4096")):
        with pytest.raises(AccuracyKitError, match=cause):
            loading.load(path, overrides)
