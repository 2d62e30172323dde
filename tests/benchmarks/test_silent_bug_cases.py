"""The benchmark of silent bugs describes every case that it has."""

import importlib.util
import re

import pytest

from program import ROOT

_spec = importlib.util.spec_from_file_location("catalogue", ROOT / "kernels/benchmarks/silent_bugs/catalogue.py")
catalogue = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(catalogue)


def test_every_case_has_a_source_of_its_own_a_cause_and_codes():
    cases = catalogue.cases()
    assert {case.name for case in cases} == catalogue.right_codes().keys()
    assert len({case.source for case in cases}) == len(cases)
    for case in cases:
        assert re.fullmatch(r"https://\S+/\d+", case.source), case.name
        assert case.cause.endswith("."), case.name
        assert all("==" in package for package in case.packages), case.name
        assert '"--bug"' in case.script.read_text(), case.name
        assert "accuracy_kit" not in case.script.read_text(), case.name
    assert sum(case.release is not None for case in cases) >= 5


def test_cases_are_chosen_by_name_or_set():
    assert [case.name for case in catalogue.cases(["doge_sdpa"])] == ["doge_sdpa"]
    assert {case.set for case in catalogue.cases(["known"])} == {"known"}
    with pytest.raises(catalogue.BenchmarkError, match="no case or set is named dodge"):
        catalogue.cases(["dodge"])


def test_a_case_without_a_source_is_refused(tmp_path):
    (tmp_path / "case.py").write_text('"""A cause.\n\nSet: blind\nRanks: 1\n"""')
    with pytest.raises(catalogue.BenchmarkError, match="Source: URL"):
        catalogue.read_case(tmp_path / "case.py")
