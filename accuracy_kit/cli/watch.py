"""accuracy-kit watch"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.errors import ProfileError
from accuracy_kit.watch.plan import RECHECK_EVERY


def watch(
    context: typer.Context,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to keep curves and incidents. A restart carries on there.")
    ] = None,
    recheck_every: Annotated[
        int, typer.Option(min=0, metavar="N", help="Compute every Nth step again, to find a faulty GPU. 0 is never.")
    ] = RECHECK_EVERY,
    on_incident: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command, which gets each incident's JSON on stdin.")
    ] = None,
    stop_on: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="End the job at such an incident, such as non-finite.")
    ] = None,
    allow: Annotated[list[str] | None, typer.Option(metavar="CODE", help="A finding that is intended.")] = None,
) -> None:
    """Stay with a real job, and explain a NaN, a spike or a faulty GPU when it happens. It exits as the job does.

    Example: accuracy-kit watch --stop-on non-finite -- torchrun --nproc-per-node 8 train.py
    """
    from accuracy_kit.watch import launcher
    from accuracy_kit.watch.disk import say

    if not (command := context.obj):
        raise ProfileError("watch needs a command after `--`, as in accuracy-kit watch -- python train.py.")
    stopping, allowed = launcher.codes_in(stop_on or [], "--stop-on"), launcher.codes_in(allow or [], "--allow")
    if own := set(allowed).intersection(launcher.OWN_CODES):
        raise ProfileError(f"--allow {own.pop()}: that is an incident, and no check's finding. Drop it.")
    folder = launcher.folder_for(out, command)
    say(f"watching, in {folder.path}")
    status = launcher.Vigil(folder, recheck_every, on_incident, stopping, allowed).run(command)
    raise typer.Exit(launcher.end_like(status))
