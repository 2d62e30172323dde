"""What the ranks answered, as one verdict, one screen and one page."""

import dataclasses
from pathlib import Path

import pytest

from accuracy_kit.audit import report, results, verdict
from accuracy_kit.audit.results import EXPERIMENTS, Fault, Outcome, Plan
from accuracy_kit.audit.workflow import plan_for
from accuracy_kit.errors import ProfileError
from accuracy_kit.reports.layout import as_text
from browser import rendered
from program import codes, variant

HOSTILE = "</script><img src=x onerror=document.title='ran'>"
LEAK = Fault("future-leak", "outputs move with later tokens", "layers.0.attention")
PASSED = Outcome("future", "passed", "changed later tokens", 1e-6)
FAILED = Outcome("future", "failed", "changed later tokens", 1e-7, [LEAK])
UNABLE = Outcome("future", "unable", "out of memory")
INAPPLICABLE = Outcome("future", "inapplicable", "it is an encoder")


@pytest.fixture
def judged(baseline, tmp_path, monkeypatch):
    """Audit a sound run whose ranks gave these first outcomes, and passed the rest. None stands for no answer."""
    monkeypatch.chdir(tmp_path)

    def judge(*firsts, allowed=(), **metadata):
        profile = baseline.metadata.profile | {"allow_findings": list(allowed)}
        metadata["checked"] = {name: {"tried": "all"} for name in ("token-weights", "shared-data", "updates")}
        record = variant(baseline, tmp_path / "run", ranks=len(firsts), profile=profile, **metadata)
        for rank, first in enumerate(firsts):
            if first:
                rest = [Outcome(name, "passed", "it was tried in many ways " * 9, 1e-3) for name in EXPERIMENTS[1:]]
                results.write(tmp_path / "run", rank, [first, *rest])
        return verdict.judge(record, 3)

    return judge


def text_of(audit):
    return as_text(report.title_of(audit), report.sections_of(audit))


@pytest.mark.parametrize(
    ("firsts", "allowed", "result", "status"),
    [
        ((INAPPLICABLE, INAPPLICABLE), (), "inapplicable", 0),
        ((INAPPLICABLE, PASSED), (), "passed", 0),
        ((PASSED, UNABLE), (), "unable", 2),
        ((PASSED, None), (), "unable", 2),
        ((UNABLE, FAILED), (), "failed", 1),
        ((FAILED, None), (), "failed", 1),
        ((PASSED, FAILED), ("future-leak",), "failed", 0),
        ((FAILED, UNABLE), ("future-leak",), "unable", 2),
        ((FAILED,), ("sample-leak",), "failed", 1),
        ((Outcome("future", "failed", "it names no fault"),), ("future-leak",), "failed", 1),
    ],
)
def test_the_worst_rank_decides(judged, firsts, allowed, result, status):
    audit = judged(*firsts, allowed=allowed)
    document = report.as_json(audit)
    assert (document["experiments"][0]["result"], audit.status, document["passed"]) == (result, status, not status)
    assert codes(document) == ["future-leak"] * (FAILED in firsts)
    assert text_of(audit).startswith(("PASSED", "FAULTY", "NO VERDICT")[status])
    assert ("(allowed)" in text_of(audit)) == (FAILED in firsts and "future-leak" in allowed)


def test_a_rank_is_named_only_for_what_others_lack(judged):
    def own(rank, *more):
        faults = [dataclasses.replace(LEAK, script=f"leak {rank}.py"), *more]
        return Outcome("future", "failed", "tried", 10.0 ** (rank - 6), faults, ["shared", f"note {rank // 2}"])

    audit = judged(own(0), own(1, Fault("labels-shifted", "by two")), own(2))
    document = report.as_json(audit)
    assert [(found["message"], found["module"], found["script"]) for found in document["findings"]] == [
        (LEAK.message, LEAK.module, "run/audit/leak 0.py"),
        ("on rank 1, by two", None, None),
    ]
    assert document["notes"] == ["shared", "on ranks 0, 1, note 0", "on rank 2, note 1"]
    assert document["experiments"][0]["sensitivity"] == pytest.approx(1e-4)
    assert "python 'run/audit/leak 0.py'" in text_of(audit)


def test_a_run_that_failed_keeps_its_findings_and_passes_nothing_more(judged):
    audit = judged(FAILED, None, finished=False, failure="the command was killed by signal 9")
    unable = [own for own in audit.experiments if own.result == "unable"]
    assert (audit.status, len(unable)) == (1, len(audit.experiments) - 1)
    assert all("killed by signal 9" in own.reason for own in unable)


def test_the_runs_own_findings_count_once(judged):
    seen = [
        {"code": code, "message": f"{code} was seen", "step": 2} for code in ("updates-lost", "gradient-lost", None)
    ]
    audit = judged(PASSED, observations=seen, unseen=[{"kind": "copy", "reason": "a copy was not seen"}])
    document = report.as_json(audit)
    assert (audit.status, codes(document), document["notes"]) == (
        1,
        ["updates-lost", "gradient-lost"],
        ["None was seen"],
    )
    assert [own["name"] for own in document["experiments"] if own["result"] == "failed"] == ["updates"]
    assert all(words in text_of(audit) for words in ("accuracy-kit show run --step 2", "copy: a copy was not seen"))


def test_many_ranks_fit_one_screen(judged):
    faults = [Fault("operator-wrong", f"addmm is off by {rank}") for rank in range(64)]
    audit = judged(*(Outcome("future", "failed", "tried", 0, [fault], [fault.message]) for fault in faults))
    assert (len(report.findings_of(audit)), len(audit.notes)) == (64, 64)
    assert len(text_of(audit).splitlines()) <= 32
    assert "and 61 more" in text_of(audit)


@pytest.mark.parametrize(
    ("step", "first", "last", "plan"),
    [
        (None, 0, None, (3, 3)),
        (1, 0, None, (1, 2)),
        (7, 0, 10, (7, 7)),
        (None, 0, 2, (2, 2)),
        (1, 0, 1, (1, 1)),
        (None, 100, None, (103, 103)),
        (101, 100, 200, (101, 102)),
    ],
)
def test_the_plan_fits_the_training(step, first, last, plan):
    assert plan_for(step, first, last, False) == Plan(*plan)


@pytest.mark.parametrize(
    ("step", "first", "last", "remedy"),
    [(5, 0, 4, "Give 4 or less"), (5, 5, 9, "Give 6 or more"), (None, 5, 5, "Raise")],
)
def test_a_step_that_the_training_lacks_is_refused(step, first, last, remedy):
    with pytest.raises(ProfileError, match=remedy):
        plan_for(step, first, last, False)


def test_the_page_marks_forbidden_cells_that_moved(judged):
    picture = {
        "starts": [0, 4, 8],
        "length": 9,
        "moves": [[1.0, 0.25, float("nan")], [0.0, 1.0, 1e-9], [0.1, 0.01, 1.0]],
        "forbidden": [[j > i for j in range(3)] for i in range(3)],
    }
    failed = Outcome("future", "failed", HOSTILE, 1e-7, [Fault("future-leak", "it leaks", HOSTILE)], [], picture)
    report.write_page(Path("page.html"), judged(PASSED, failed))
    probe = """<script>
    document.body.dataset.cells = [...document.querySelectorAll("rect")].map((cell) => cell.classList[0]).join(" ");
    document.body.dataset.before = find("#audit output").textContent;
    find("rect.leak").onmouseenter();
    </script>"""
    page = rendered(Path("page.html").absolute(), probe)
    assert 'data-cells="reach leak leak paper reach closed reach reach reach"' in page
    assert 'data-before="2 of 3 forbidden cells moved' in page
    assert "Outputs at 0 to 3: changing the tokens at 4 to 7 moves them by 2.5e-1, and must not." in page
    assert all(f"<th>{name}</th>" in page for name in (*EXPERIMENTS, "updates"))
    assert ("<title>FAULTY" in page, "<img" in page, page.count("&lt;img")) == (True, False, 2)
