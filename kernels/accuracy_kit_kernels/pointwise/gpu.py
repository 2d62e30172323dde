"""Write a formula out as a Triton kernel."""

import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.pointwise.operands import Access, Plan, names
from accuracy_kit_kernels.pointwise.tracing import Program, as_source
from accuracy_kit_kernels.triton_tools import launch, store_narrowed, widen

_TEMPLATES = {
    "integer": "tl.full([1, 1], {}, tl.int64)",
    "abs": "tl.abs({})",
    "where": "tl.where({}, {}, {})",
    "floor": "tl.floor({})",
    "single": "{}.to(tl.float32).to(tl.float64)",
    "single_root": "tl.sqrt({}.to(tl.float32).to(tl.float64)).to(tl.float32).to(tl.float64)",
    "bits": "{}.to(tl.int64, bitcast=True)",
    "from_bits": "{}.to(tl.float64, bitcast=True)",
    "to_float": "{}.to(tl.float64)",
}
_TILE = 512


def run(program: Program, plan: Plan, results: Sequence[torch.Tensor] | None, device: torch.device) -> None:
    """Without `results`, they replace the first operands."""
    kernel = _compile(program, plan.accesses, results and tuple(result.dtype for result in results))
    length = _TILE if plan.rows == 1 else 128
    programs = -(-plan.rows // (_TILE // length)) * -(-plan.columns // length)
    arguments = (plan.rows, plan.columns, *plan.arguments, *(results or ()))
    launch(kernel, programs, device, *arguments, ROWS=_TILE // length, LENGTH=length)


@cache
def _compile(program: Program, accesses: tuple[Access, ...], dtypes: tuple[torch.dtype, ...] | None) -> Any:
    body = as_source(program, _TEMPLATES, [_load(number, access) for number, access in enumerate(accesses)])
    for n, step in enumerate(program.results):
        store = "tl.store" if (dtypes[n] if dtypes else accesses[n].dtype) in (torch.bool, torch.float64) else "store"
        body.append(
            f"{store}({'result' if dtypes else 'data'}{n} + place, tl.broadcast_to(v{step}, ROWS, LENGTH), inside)"
        )
    operands = [name for group in names(accesses) for name in group]
    integers = ["rows", *(name for name in operands if not name.startswith("data"))]
    parameters = ["rows", "columns", *operands, *(f"result{n}" for n in range(len(dtypes or ())))]
    typed = ", ".join(f"{name}: tl.int64" if name in integers else name for name in parameters)
    lines = [
        f"def formula({typed}, ROWS: tl.constexpr, LENGTH: tl.constexpr):",
        "strips = tl.cdiv(tl.cast(columns, tl.int64), LENGTH).to(tl.int32)",
        "row = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]",
        "column = (tl.program_id(0) % strips).to(tl.int64) * LENGTH + tl.arange(0, LENGTH)[None, :]",
        "place = row * columns + column",
        "inside = (row < rows) & (column < columns)",
        *body,
    ]
    # Triton reads a kernel's source, and finds it by this name.
    source = "\n    ".join(lines) + "\n"
    name = f"<accuracy-kit formula {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "widen": widen, "store": store_narrowed}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["formula"], do_not_specialize=integers)


def _load(n: int, access: Access) -> str:
    if access.form == "number":
        return f"(tl.zeros([1, 1], tl.int64) + bits{n}).to(tl.float64, bitcast=True)"
    if access.form == "counter":
        return f"start{n} + place * stride{n}"
    entry = f"row // repeats{n} % count{n}"
    forms = {"full": "place, inside", "line": f"{entry} * columns + column, inside", "point": f"{entry}, row < rows"}
    stored = f"tl.load(data{n} + {forms[access.form]})"
    if access.dtype == torch.bool:
        return f"{stored} != 0"
    return stored if access.dtype == torch.float64 else f"widen({stored}).to(tl.float64)"
