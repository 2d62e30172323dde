"""Each fault is named with its module, and the same training without it is silent."""

import pytest

import leaking
import on_two_ranks
import sloping
from accuracy_kit.audit.results import Plan
from audited import assert_silent, audited, faults_of, results_of, told
from catalogue import CORRECT, ranks_of
from small_transformer import trainings_in

TRAININGS = {
    name: training for module in (leaking, sloping, on_two_ranks) for name, training in trainings_in(module).items()
}
QUICK = ("mask_off_by_one_in_bf16", "boundary_off_by_one", "unseen_kernel_in_bf16", "recomputed_with_other_dropout")


def each(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in names]
    )


def audit_of(name, folder, *arguments, **options):
    module = TRAININGS[name].__module__
    return audited(folder, f"{module}:{name}", *arguments, ranks=2 if module == "on_two_ranks" else 1, **options)


@each(name for name, training in TRAININGS.items() if training.fault)
def test_the_fault_is_named(name, tmp_path):
    (code, module), audit = TRAININGS[name].fault, audit_of(name, tmp_path, True)
    named = [own for found, own in faults_of(audit) if found == code]
    assert (audit.status, bool(named)) == (1, True), told(audit)
    assert module in (..., named[0]), told(audit)


@each(TRAININGS)
def test_a_correct_training_is_silent(name, tmp_path):
    training = TRAININGS[name]
    audit = audit_of(name, tmp_path, *[False] * bool(training.fault))
    assert_silent(audit, *training.passed)
    assert not getattr(training, "note", None) or training.note in " ".join(audit.notes)


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize("name", CORRECT)
def test_so_are_the_correct_trainings_of_the_checks(name, tmp_path):
    assert_silent(audited(tmp_path, "forked_runs:_train", name, False, ranks=ranks_of(name)))


def test_the_first_step_can_be_audited_and_drawn(tmp_path):
    audit = audit_of("one_pair_leaks", tmp_path, True, plan=Plan(1, 2, draws=True))
    picture = next(outcome.picture for outcome in audit.experiments if outcome.name == "future")
    cells = [(row, column) for row in range(12) for column in range(12)]
    assert [
        (row, column) for row, column in cells if picture["forbidden"][row][column] and picture["moves"][row][column]
    ] == [(7, 8)]
    assert all(picture["moves"][row][column] for row, column in cells if column <= row < 11)


@pytest.mark.sweep
def test_a_function_that_no_gradient_reaches_does_not_count_as_tested(tmp_path):
    audit = audited(tmp_path, "sloping:behind_a_closed_gate")
    assert (audit.status, results_of(audit)["functions"]) == (0, "inapplicable"), told(audit)
    assert "was not tested there" in " ".join(audit.notes)


@pytest.mark.sweep
def test_a_step_without_a_backward_pass_gives_no_verdict(tmp_path):
    audit = audited(tmp_path, "sloping:by_torch_func")
    assert (audit.status, results_of(audit)["gradients"], results_of(audit)["future"]) == (2, "unable", "unable")
