"""Shows, without the kit, that each real release misbehaves: a measure that must be about 0 is taken in both forms.

A measure gets the script's variables as they are after its last step.
"""

import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from launching import APART_FROM_THE_HUB, installed
from torch import Tensor

from catalogue import BenchmarkError, Case, cases

ROUNDING, FAULT = 1e-4, 1e-2


def gap(ours: Tensor, right: Tensor) -> float:
    return ((ours - right).norm() / right.norm()).item()


def gradient(model: torch.nn.Module, backward: Callable[[], Any]) -> Tensor:
    model.zero_grad()
    torch.manual_seed(2)
    backward()
    return torch.cat([(0 * w if w.grad is None else w.grad).flatten() for w in model.parameters()])


def trainer_accumulation(run: Any) -> float:
    """The gradient that the Trainer builds from its micro-batches, against that of all their tokens at once."""
    trainer = run.Trainer(run.model, run.arguments)
    batch = {key: torch.stack([row[key] for row in run.rows[:4]]) for key in run.rows[0]}
    parts = [{key: value.chunk(run.parts)[part] for key, value in batch.items()} for part in range(run.parts)]
    ours = gradient(run.model, lambda: [trainer.training_step(run.model, part) for part in parts])
    return gap(ours, gradient(run.model, lambda: run.model(**batch).loss.backward()))


def llama_packed_with_mask(run: Any) -> float:
    """The second document's logits, against those that it has alone."""
    packed = run.model(input_ids=run.ids, position_ids=run.positions, attention_mask=run.mask).logits
    return gap(packed[:, 5:], run.model(input_ids=run.ids[:, 5:]).logits)


def doge_sdpa(run: Any) -> float:
    """The first tokens' logits, against those that they have with nothing after them."""
    return gap(run.model(input_ids=run.ids).logits[:, :6], run.model(input_ids=run.ids[:, :6]).logits)


def git_caption_loss(run: Any) -> float:
    """The share of targets that are not the token after the one that predicts them."""
    with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as spy:
        run.loss_of(run.ids, run.images)
    return (spy.call_args.args[1].view(4, 11) != run.ids[:, 1:]).float().mean().item()


def mamba_left_padding(run: Any) -> float:
    """The shortest text's logits, against those that it has without padding."""
    row = run.mask.sum(1).argmin()
    padded = run.model(input_ids=run.ids, attention_mask=run.mask.long()).logits[row, run.mask[row]]
    return gap(padded, run.model(input_ids=run.ids[row, run.mask[row]][None]).logits[0])


def checkpointed_rrelu(run: Any) -> float:
    """The gradient, against that with the same noise and no recomputation."""
    model = run.Model()  # the slopes are uninitialised memory, which may have put NaN into the trained weights
    ours = gradient(model, lambda: model(run.x).square().sum().backward()).nan_to_num()
    return gap(ours, gradient(model, lambda: model.head(model.block(run.x)).square().sum().backward()))


def compiled_memory_budget(run: Any) -> float:
    """The compiled gradient, against the eager one from the same seed."""
    ours = gradient(run.model, lambda: run.compiled(run.x).square().sum().backward())
    return gap(ours, gradient(run.model, lambda: run.model(run.x).square().sum().backward()))


MEASURES = {
    measure.__name__: measure
    for measure in (
        *(trainer_accumulation, llama_packed_with_mask, doge_sdpa, git_caption_loss, mamba_left_padding),
        *(checkpointed_rrelu, compiled_memory_budget),
    )
}


def is_confirmed(case: Case) -> bool:
    values = []
    for flags in ([], ["--bug"]):
        torch.compiler.reset()
        with mock.patch.object(sys, "argv", [str(case.script), *flags]):
            values.append(MEASURES[case.name](SimpleNamespace(**runpy.run_path(str(case.script)))))
    correct, faulty = values
    confirmed = correct < ROUNDING and faulty > FAULT
    print(
        f"{case.name:30} correct {correct:<8.2g} faulty {faulty:<8.2g} {'confirmed' if confirmed else 'NOT CONFIRMED'}"
    )
    return confirmed


def main(names: list[str]) -> bool:
    chosen = [case for case in cases(names) if case.name in MEASURES]
    if len(chosen) != 1:  # a process can hold only one release of a library
        return {subprocess.run([sys.executable, __file__, case.name]).returncode for case in chosen} == {0}
    os.environ.update(APART_FROM_THE_HUB)
    sys.path[:0] = installed(chosen[0].packages)
    return is_confirmed(chosen[0])


if __name__ == "__main__":
    try:
        sys.exit(0 if main(sys.argv[1:]) else 1)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
