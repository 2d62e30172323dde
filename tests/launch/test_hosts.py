"""Several launchers on this machine make one record, as they would on several hosts."""

import json
import signal
import sys
from contextlib import ExitStack

import pytest

from accuracy_kit.cli.app import dispatch
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.launch import hosts, protocol
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import parts
from accuracy_kit.workflows import replay
from launchers import COLLECTIVE, HANG, HOST, PLAIN, SCRIPT, TORCHRUN, Cluster, contents, ended, until
from program import free_port, judge, kit, variant


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_two_launchers_of_torchrun_make_the_record_of_one(cluster):
    command = [*TORCHRUN, f"--master-port={free_port()}", "--nnodes={nodes}", "--node-rank", "{node_rank}"]
    first, second = cluster.both("--steps", 3, "--format", "json", "--", *command, "train.py", "ddp")
    ended(second, 0)
    result = json.loads(first.communicate()[0])
    assert (first.returncode, result["ranks"], result["steps"], result["findings"]) == (0, 2, 3, [])
    assert result["provenance"]["hosts"] == [HOST, HOST]
    assert "{node_rank}" in result["profile"]["command"]
    assert sorted(path.name for path in (cluster.out / "logs").iterdir()) == ["command-1.log", "command.log"]
    command = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", "train.py", "ddp"]
    kit("run", "--steps", 3, "--out", "one", "--", *command, cwd=cluster.folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    compared = judge(cluster.out, cluster.folder / "one")
    assert (compared["verdict"], compared["passed"], bool(compared["environment"])) == ("identical", True, False)


def test_every_launcher_exits_with_the_verdict_and_an_old_folder_is_left_alone(cluster):
    # Node 0's command ends first, and its clean-up must spare node 1's, which saves the checkpoint.
    wait = "while not os.path.exists('gone'): time.sleep(0.05)\n"
    (cluster.folder / "train.py").write_text(
        f"{SCRIPT}if node:\n    {wait}    torch.save(model.state_dict(), 'last.pt')"
    )
    arguments = ["--set", "checkpoint=last.pt", *PLAIN]
    launchers = [cluster.start(node, *arguments, f"--node-rank={node}") for node in (0, 1)]
    until(lambda: parts.is_finished(cluster.out, 0) and not cluster.processes(0))
    (cluster.folder / "gone").touch()
    for launcher in launchers:
        ended(launcher, 0)
    assert "checkpoint" in open_record(cluster.out).kinds
    kit("bless", "run", "--reason", "The first", cwd=cluster.folder)
    assert "hosts" not in open_record(next(cluster.folder.glob("baselines/*/*.parquet"))).metadata.provenance
    first, second = cluster.both("--check", *arguments, out="red", RATE="0.2")
    assert "DIVERGED" in ended(first, 1)
    assert "is no pass" in ended(second, 1)
    before = contents(cluster.out)
    for launcher in cluster.both(*arguments):
        assert "--out run" in ended(launcher, 2)
    assert contents(cluster.out) == before


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_host_is_named_and_the_steps_stay_readable(cluster, lost):
    launchers = cluster.both("--node-timeout", 1, *PLAIN, **COLLECTIVE)
    cluster.wait_for("hanging-0", "hanging-1")
    launchers[lost].kill()
    assert f"node {lost} ({HOST}) was lost" in ended(launchers[1 - lost], 2)
    metadata = open_record(cluster.out).metadata
    assert (metadata.finished, metadata.ranks, metadata.steps > 0) == (False, 2, True)
    until(lambda: not cluster.processes(0) and not cluster.processes(1))
    if lost == 0:  # nothing in the folder says that this run is over
        before = contents(cluster.out)
        assert "already exists" in ended(cluster.start(1, "--node-timeout", 1, *PLAIN), 2)
        assert contents(cluster.out) == before


def test_a_failed_command_ends_a_host_that_hangs(cluster):
    launchers = [cluster.start(0, *PLAIN, **HANG), cluster.start(1, *PLAIN, AFTER_TWO="sys.exit('out of luck')")]
    for launcher in launchers:
        said = ended(launcher, 2)
        assert f"node 1 ({HOST}): the command exited with status 1" in said
        assert "out of luck" in said
        assert f"node 0 ({HOST}): " not in said
    assert not cluster.processes(0)


def test_a_taken_rank_is_refused_and_an_interrupted_host_is_named(cluster):
    first, second = cluster.both(*PLAIN, nodes=3)
    cluster.wait_for("run/hosts/1.joined")
    assert f"is taken: node 1 ({HOST})" in ended(cluster.start(1, *PLAIN, nodes=3), 2)
    assert "already exists" in ended(cluster.start(0, *PLAIN, nodes=3), 2)
    second.send_signal(signal.SIGTERM)
    ended(second, 2)
    assert f"node 1 ({HOST}): the run was interrupted" in ended(first, 2)


@pytest.mark.parametrize(("node", "expected"), [(0, "node 1 did not join"), (1, "node 0 did not join")])
def test_a_host_that_never_starts_is_named(cluster, node, expected):
    assert expected in ended(cluster.start(node, "--set", "timeout=0.2", *PLAIN), 2)


def test_hosts_that_were_started_differently_train_nothing(cluster):
    launchers = [cluster.start(0, *PLAIN, "--lr=1"), cluster.start(1, "--check", "--steps", 2, *PLAIN, "--lr=2")]
    for launcher in launchers:
        said = ended(launcher, 2)
        assert all(part in said for part in ("--check is True there", "steps is 2 there", "'--lr=2' there"))
    assert not any((cluster.out / "logs").iterdir())


@pytest.mark.sweep
def test_a_hidden_word_may_hold_the_node_s_rank_and_reaches_no_host_s_file(cluster):
    line = f"{sys.executable} train.py --login swordfish --node-rank="
    for launcher in [cluster.start(node, "--", "sh", "-c", f"{line}{node}") for node in (0, 1)]:
        ended(launcher, 0)
    assert [path.name for path, text in contents(cluster.out).items() if text and b"swordfish" in text] == [
        "command.json"
    ]


@pytest.mark.sweep
def test_the_others_give_no_pass_if_node_0_dies_before_its_verdict(cluster):
    wait = "while node and not os.path.exists('killed'): time.sleep(0.05)"
    first, second = cluster.both("--node-timeout", 1, "--set", "timeout=20", *PLAIN, AFTER_TWO=wait)
    cluster.wait_for("run/hosts/0.ended")
    first.kill()
    (cluster.folder / "killed").touch()
    assert f"node 0 ({HOST}) gave no verdict" in ended(second, 2)


def test_a_launcher_that_died_while_joining_gives_a_later_one_no_pass(cluster):
    first = cluster.start(0, "--node-timeout", 1, *PLAIN)
    cluster.wait_for("run/hosts/0.joined")
    first.kill()
    said = ended(cluster.start(1, "--node-timeout", 1, *PLAIN, BEFORE="sys.exit('no rendezvous')"), 2)
    assert f"node 0 ({HOST}) was lost" in said


def test_a_folder_of_the_user_s_is_left_alone(cluster):
    (cluster.out / "hosts").mkdir(parents=True)
    (cluster.out / "notes.txt").write_text("mine")
    before = contents(cluster.out)
    for node in (0, 1, None):
        assert "already exists" in ended(cluster.start(node, *PLAIN), 2)
    assert contents(cluster.out) == before


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("torch.set_num_threads(1 + node)", "different environments (threads is 1 and 2"),
        ("os.environ['WORLD_SIZE'] = '1'; node and sys.exit()", f"node 1 ({HOST}): the command ended without training"),
        ("os.environ['WORLD_SIZE'] = '3'", "Check that rank 2 trained"),
        ("os.environ.update(RANK='0', WORLD_SIZE='1')", "as ranks of one group"),
    ],
)
def test_ranks_that_are_not_one_training_give_no_record(cluster, before, expected):
    for launcher in cluster.both(*PLAIN, BEFORE=before):
        assert expected in ended(launcher, 2)
    assert not open_record(cluster.out).metadata.finished


def test_a_rough_end_after_the_last_step_waits_for_the_other_host(cluster):
    (cluster.folder / "rough.sh").write_text(f"{sys.executable} train.py; touch ended; exit 3")
    late = "while not os.path.exists('ended') and not node: time.sleep(0.05)"
    for launcher in cluster.both("--steps", 2, "--", "sh", "rough.sh", AFTER_TWO=late):
        ended(launcher, 0)


def test_without_nodes_a_placeholder_stays_and_a_failure_says_so(tmp_path):
    said = kit("run", "--", "sh", "-c", "echo got {node_rank}; false", cwd=tmp_path, expect=2).stderr
    assert "got {node_rank}" in said
    assert "only `run --nodes N --node-rank R` fills in" in said


def test_only_the_nodes_rank_may_differ():
    def differences(word, **facts):
        first = {"command": ["--node-rank=0 --port=100"], "commit": "a"}
        return hosts.differences(first, {"command": [word], "commit": "a", **facts}, 1)

    assert not differences("--node-rank=1 --port=100")
    assert not differences("--node-rank=1 --port=100", commit=None)
    assert differences("--node-rank=1 --port=100", commit="b")
    assert differences("--node-rank=2 --port=100")
    assert differences("--node-rank=1 --port=101")


def test_processes_with_one_number_on_two_hosts_are_kept_apart(tmp_path, monkeypatch):
    (tmp_path / parts.FOLDER).mkdir()
    for node, event in (("0", "training"), ("1", "failed")):
        monkeypatch.setenv(protocol.NODE_VARIABLE, node)
        protocol.mark_path(tmp_path, event).touch()
    assert protocol.marks(tmp_path, "failed", 0) == protocol.marks(tmp_path, "training", 1) == {}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nodes 2", "also needs --out."),
        ("--nodes 2 --node-rank 0", "also needs --out."),
        ("--node-rank 0 --out a", "also needs --nodes."),
        ("--nodes 0 --node-rank 0 --out a", "--nodes 0 is not"),
        ("--nodes 2 --node-rank 2 --out a", "--node-rank 2 is not among"),
        ("--nodes 2 --node-rank -1 --out a", "--node-rank -1 is not among"),
        ("--nodes 2 --node-rank 0 --out a --node-timeout nan", "--node-timeout nan"),
        ("smoke --nodes 2 --node-rank 0 --out a", "torchrun --nnodes 2"),
    ],
)
def test_bad_flags_write_nothing(flags, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = [] if "smoke" in flags else ["true"]
    assert dispatch(["run", *flags.split()], command) == 2
    assert expected in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_run_of_several_hosts_is_not_replayed_on_one(smoke):
    spread = variant(smoke, provenance=smoke.metadata.provenance | {"hosts": ["first", "second"]})
    with pytest.raises(AccuracyKitError, match="was made on 2 hosts"):
        replay.trial_of(spread, None, spread)
