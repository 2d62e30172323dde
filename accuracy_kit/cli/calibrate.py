"""accuracy-kit calibrate"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption
from accuracy_kit.noise.report import sight_lines
from accuracy_kit.readers.registry import open_one
from accuracy_kit.reports.comparison import place_of
from accuracy_kit.reports.layout import count


def calibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that you trust.")],
    reruns: Annotated[int, typer.Option(min=2, max=64, metavar="N", help="How often to repeat it.")] = 4,
    profile: options.MovedProfileOption = None,
    yes: options.YesOption = False,
    format: FormatOption = Format.text,
) -> None:
    """Repeat a run with rounding-sized noise, and keep the floor with it for --noise. Call it where the run was made.

    What the reruns write, such as checkpoints, is discarded.

    Example: accuracy-kit calibrate runs/train-1
    """
    from accuracy_kit.noise import calibrate as workflow
    from accuracy_kit.noise import floors, sight

    record = workflow.calibrate(open_one(run), reruns, profile, lambda code: options.ask_to_run(code, yes), output.note)
    widened = floors.widened(record)
    last = sight.last_narrow_step(widened)
    sights, wide, place = sight.sights(widened, 0, last), record.metadata.steps - last, place_of(record)
    if format == Format.json:
        facts = {"last_step": last, "steps_left_out": wide, "sights": [it._asdict() for it in sights]}
        output.result_json({"run": place, "reruns": reruns, **facts})
        return
    quoted = shlex.quote(place)
    steps = f" --steps {last}" * bool(wide and last > record.metadata.first_step)
    sections = [
        ("Can see", sight_lines(sights)),
        ("Too wide", [f"{count(wide, 'step')} after step {last}, of which --noise can prove nothing"] if wide else []),
        (
            "Next",
            [f"accuracy-kit compare OTHER_RUN {quoted} --noise{steps}", f'accuracy-kit bless {quoted} --reason "..."'],
        ),
    ]
    output.report(f"CALIBRATED  {place} ({count(reruns, 'rerun')})", sections, format, "green")
