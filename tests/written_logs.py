"""One training as many tools would log it. Each line follows the format string in that tool's source."""

import json

import numpy as np
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import judge

STEPS = range(1, 10)
ROWS = [(step, float(np.float32(10.4 - step / 7)), float(np.float32(1 + step / 7)), step / 7e3) for step in STEPS]
PATTERN = r"it=(?P<step>\d+) L=(?P<loss>\S+) g=(?P<grad_norm>\S+)"


def logs(loss, norm, rate):
    return {"loss": loss, "grad_norm": norm, "learning_rate": rate}


def swift(step, *values):
    rounded = {key: round(value, 8) for key, value in logs(*values).items()}
    return json.dumps(
        rounded | {"epoch": 0.1, "global_step/max_steps": f"{step}/9", "train_speed(s/it)": np.random.rand()}
    )


def old_trainer(step, loss, *others):
    return str(logs(round(loss, 4), *others) | {"epoch": round(step / 9, 2)})


def titan(step, loss, norm, _):
    return (
        f"[titan] 2026-03-02 10:00:01,120 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  "
        f"\x1b[38;2;180;60;0mgrad_norm: {norm:7.4f}  \x1b[36mmemory:  2.11GiB(2.66%)  \x1b[34mtps: 81,201\x1b[39m"
    )


def megatron(step, loss, norm, rate):
    return (
        f" iteration {step:8d}/{9:8d} | learning rate: {rate:.6E} | lm loss: {loss:.6E} | grad norm: {norm:.3f} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


# The header, and the line of a step, a loss, a norm and a rate.
FORMATS = {
    "swift": ("", swift),
    "old trainer": ("", old_trainer),
    "trainer": ("", lambda _, *values: str({key: f"{x:.4g}" for key, x in (logs(*values) | {"epoch": 1}).items()})),
    "json lines": ("", lambda step, loss, _, rate: json.dumps({"step": step - 1, "train/loss": loss, "lr": rate})),
    "torchtitan": ("", titan),
    "nanogpt": ("", lambda step, loss, *_: f"iter {step - 1}: loss {loss:.4f}, time 211.40ms, mfu -100.00%"),
    "wandb": (
        '"Step","red-sun-7 - loss","red-sun-7 - loss__MIN","red-sun-7 - loss__MAX"\n',
        lambda step, loss, *_: f'"{step - 1}","{loss}","{loss}","{loss}"',
    ),
    "mlflow": (
        "run_id,key,value,step,timestamp\n",
        lambda step, loss, norm, _: f"7e1,loss,{loss},{step},1772\n7e1,grad_norm,{norm},{step},1772",
    ),
    "tsv": ("Iteration\tTrain Loss\tLR\n", lambda step, loss, _, rate: f"{step}\t{np.float32(loss)!s}\t{rate:.2e}"),
    "spreadsheet": (
        "Run 7;;\n;;\nSTEP;Loss;Grad Norm\n",
        lambda step, loss, norm, _: f"{step};{loss:.6g};{norm:.3f}".replace(".", ","),
    ),
    "megatron": ("", megatron),
    "loss file": ("", lambda step, loss, *_: f"{step} {loss}"),
    "own": ("", lambda step, loss, norm, _: f"I it={step} L={loss:.3f} g={norm:.2e} 41 tok/s"),
}
KNOWN = [name for name in FORMATS if name != "own"]
NEW = [name for name in KNOWN if name not in ("megatron", "loss file")]


def some_of_new(*usual):
    """The others only repeat the point, and run with `-m long`."""
    marks = [pytest.mark.sweep, pytest.mark.long]
    return [name if name in usual else pytest.param(name, marks=marks) for name in NEW]


def text_of(name, rows=ROWS):
    header, line = FORMATS[name]
    return header + "".join(f"{line(*row)}\n" for row in rows)


def moved(column, step, by):
    return [tuple(x + by if (index, row[0]) == (column, step) else x for index, x in enumerate(row)) for row in ROWS]


def table(steps, values, header="step,loss"):
    return f"{header}\n" + "".join(f"{step},{value}\n" for step, value in zip(steps, values, strict=True))


def first_of(result):
    assert result["verdict"] == "diverged"
    return result["first"]["step"], result["first"]["name"]


def lone_in(*paths):
    ours, theirs = (set(open_one(path).rows["name"].to_pylist()) for path in paths)
    return sorted(ours ^ theirs)


def passes(run, reference, **scope):
    try:
        return judge(run, reference, **scope)["passed"]
    except AccuracyKitError:
        return False
