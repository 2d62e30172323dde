"""accuracy-kit compare"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit import logs
from accuracy_kit.baselines.check import Check
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import BaselinesOption, Format, FormatOption
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.reports import page


def compare(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint, or another tool's log or values.")],
    reference: Annotated[
        Path | None, typer.Argument(metavar="[REFERENCE]", help="Another of those. The default is RUN's baseline.")
    ] = None,
    only: options.OnlyOption = None,
    steps: Annotated[int | None, options.number("Compare up to step N, which both must have.")] = None,
    from_step: Annotated[int | None, options.number("Compare from step N, as for a resumed run.")] = None,
    require_same: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Exit 2 unless both have this commit, torch, data, ...")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these names out.")] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN=REPLACEMENT", help="Rewrite the names on both sides.")
    ] = None,
    rtol: options.RtolOption = None,
    atol: options.AtolOption = None,
    micro_batches: options.MicroBatchesOption = None,
    html: options.HtmlOption = None,
    name: options.NameOption = None,
    baselines: BaselinesOption = None,
    strict: options.StrictOption = False,
    format: FormatOption = Format.text,
    noise: options.NoiseOption = False,
    pattern: options.PatternOption = None,
    shift: options.ShiftOption = None,
    log_every: options.LogEveryOption = None,
    averaged: options.AveragedOption = False,
    next_rate: options.NextRateOption = None,
    step_loss: options.StepLossOption = None,
    allow_unseen: Annotated[
        list[str] | None, typer.Option(metavar="KINDS", help="Give a verdict although these parts were not seen.")
    ] = None,
) -> None:
    """Compare a run, bit for bit, with its baseline or with another run.

    Example: accuracy-kit compare runs/smoke-1 --format json

    Example: accuracy-kit compare runs/train-2 runs/train-1 --noise

    Example: accuracy-kit compare new/trainer_state.json old/metrics.csv

    Example: accuracy-kit compare new.safetensors old.pt --rename '^module\\.='
    """
    scope = Scope(
        options.items("--only", only),
        steps,
        from_step,
        options.items("--require-same", require_same),
        ignore or (),
        list(map(_rule, rename or ())),
        options.tolerance_of(rtol, atol, noise),
        noise,
        allow_unseen=options.items("--allow-unseen", allow_unseen),
    )
    told = logs.Options(pattern, shift, log_every, averaged, next_rate, step_loss, micro_batches)
    check = Check(options.baselines_folder(baselines), name, scope, strict, in_full=html is not None, log_options=told)
    comparison = check(run, reference)
    if html:
        page.write(html, comparison)
    output.print_comparison(comparison, format)
    raise typer.Exit(0 if comparison.passed else 1)


def _rule(text: str) -> tuple[str, str]:
    pattern, equals, replacement = text.rpartition("=")
    if not equals or not pattern:
        raise IncomparableError(f"--rename {text} is not PATTERN=REPLACEMENT. To drop a prefix, write '^module\\.='.")
    return pattern, replacement
