"""The cases, as the docstrings of their scripts describe them, and the codes that name their causes."""

import ast
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SETS = ("known", "blind")
_REQUIRED, _OPTIONAL = {"Source", "Set", "Ranks"}, {"Release", "Packages"}


class BenchmarkError(Exception):
    """The benchmark cannot run as it was asked to."""


class Case(NamedTuple):
    script: Path
    cause: str
    source: str
    set: str
    ranks: int
    release: str | None
    """The library whose real code has the bug. Without one, the script imitates it."""
    packages: tuple[str, ...]
    """Both forms run with these in front of the installed ones. pip adds no dependencies to them."""

    @property
    def name(self) -> str:
        return self.script.stem

    def command(self, bug: bool) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(self.ranks)]
        return [sys.executable, *(torchrun if self.ranks > 1 else []), str(self.script), *(["--bug"] if bug else [])]


def read_case(script: Path) -> Case:
    cause, _, lines = (ast.get_docstring(ast.parse(script.read_text())) or "").partition("\n\n")
    fields = dict(line.partition(": ")[::2] for line in lines.splitlines())
    if (
        not _REQUIRED <= fields.keys() <= _REQUIRED | _OPTIONAL
        or fields["Set"] not in SETS
        or not fields["Ranks"].isdigit()
    ):
        raise BenchmarkError(
            f"the docstring of {script} has the fields {fields}. Give the cause, an empty line, and the lines "
            "`Source: URL`, `Set: known` or `blind`, `Ranks: N`, and if needed `Release:` and `Packages:`"
        )
    packages = tuple(fields.get("Packages", "").split())
    cause = " ".join(cause.split())
    return Case(script, cause, fields["Source"], fields["Set"], int(fields["Ranks"]), fields.get("Release"), packages)


def cases(wanted: list[str] | None = None) -> list[Case]:
    """Those with these names or in these sets, or else all."""
    every = [read_case(script) for script in sorted((HERE / "cases").glob("*.py"))]
    if unknown := set(wanted or ()) - {*SETS, *(case.name for case in every)}:
        raise BenchmarkError(f"no case or set is named {', '.join(sorted(unknown))}. See them with --list")
    return [case for case in every if not wanted or {case.name, case.set} & set(wanted)]


def right_codes() -> dict[str, list[str]]:
    return tomllib.loads((HERE / "codes.toml").read_text())
