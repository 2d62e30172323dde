"""Audit a training in forks of a loaded server. Only the start of the processes is replaced."""

import atexit
import importlib
import json
import os
from unittest import mock

from accuracy_kit.audit import verdict
from accuracy_kit.audit.results import Plan
from accuracy_kit.launch import command, protocol
from accuracy_kit.observing import guest
from accuracy_kit.workflows.run import Request, prepare
from forked_runs import _in_forks
from ranks import on_ranks

USUAL = Plan(3, 3)


def audited(folder, function, *arguments, ranks=1, joins=False, plan=USUAL):
    """`function` is "module:name", since the recorder must start before the training is imported.

    One that `joins` gets a process group even if it is alone.
    """

    def run_in_forks(profile, out, on_step):
        variables = {
            protocol.OUT_VARIABLE: str(out),
            protocol.PROFILE_VARIABLE: profile.model_dump_json(),
            protocol.AUDIT_VARIABLE: json.dumps(plan._asdict()),
        }
        (on_ranks if joins else _in_forks)(ranks, _train, function, arguments, variables, folder)
        return command.complaint(out) or command.shortfall(profile, out)

    launch = prepare(Request(None, {"command": [function]}, out=folder / "run"))
    with mock.patch.object(command, "supervise_command", run_in_forks):
        return verdict.judge(launch.run(on_step=lambda *_: None), plan.step)


def _train(function, arguments, variables, folder):
    os.environ.update(variables)
    os.chdir(folder)
    guest.arrive()
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(*arguments)
    atexit._run_exitfuncs()  # they close the record, and a fork would skip them


def results_of(audit):
    return {outcome.name: outcome.result for outcome in audit.experiments}


def faults_of(audit):
    """With the findings of the run's own checks."""
    own = [(fault.code, fault.module) for outcome in audit.experiments for fault in outcome.faults]
    return own + [(found.code, None) for found in audit.checked if (found.code, None) not in own]


def told(audit):
    lines = [(item.name, item.result, item.reason, item.faults) for item in audit.experiments]
    return "\n".join(map(str, [*(line for line in lines if line[1] in ("failed", "unable")), *audit.checked]))


def assert_silent(audit, *passed):
    """The experiments that are named must really have run."""
    assert (faults_of(audit), audit.status) == ([], 0), told(audit)
    reasons = {outcome.name: (outcome.result, outcome.reason) for outcome in audit.experiments}
    assert [(name, reasons[name]) for name in passed if reasons[name][0] != "passed"] == []
