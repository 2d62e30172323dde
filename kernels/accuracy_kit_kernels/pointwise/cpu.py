"""Write a formula out as a Numba kernel."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.pointwise.operands import Access, Plan, names
from accuracy_kit_kernels.pointwise.tracing import Program, as_source

_TEMPLATES = {
    "integer": "np.int64({})",
    "abs": "abs({})",
    "where": "tools.select({}, {}, {})",
    "floor": "np.floor({})",
    "single": "np.float64(np.float32({}))",
    "single_root": "np.float64(np.sqrt(np.float32({})))",
    "bits": "tools.float64_bits({})",
    "from_bits": "tools.float64_from_bits({})",
    "to_float": "np.float64({})",
}
_LIKE = {
    torch.float64: "0.0",
    torch.float32: "np.float32(0)",
    torch.bfloat16: "np.uint16(0)",
    torch.bool: "np.uint8(0)",
}
_COST = 4  # of an element, against one that is only read


def run(program: Program, plan: Plan, results: Sequence[torch.Tensor] | None, device: torch.device) -> None:
    """Without `results`, they replace the first operands."""
    kernel = _compile(program, plan.accesses, results and tuple(result.dtype for result in results))
    arguments = [
        item.data_ptr() if isinstance(item, torch.Tensor) else item for item in (*plan.arguments, *(results or ()))
    ]
    count = plan.rows * plan.columns
    tools.in_parallel(kernel, count, _COST * count, plan.columns, *arguments)


@cache
def _compile(program: Program, accesses: tuple[Access, ...], dtypes: tuple[torch.dtype, ...] | None) -> Any:
    setup, loads = [], []
    for n, (form, dtype) in enumerate(accesses):
        if dtype is None:
            is_number = form == "number"
            loads.append(f"tools.float64_from_bits(bits{n})" if is_number else f"start{n} + (first + i) * stride{n}")
            continue
        entry = f"row // repeats{n} % count{n}"
        place = {"full": "first, size", "line": f"{entry} * columns + column, size", "point": f"{entry}, 1"}[form]
        setup.append(f"in{n} = tools.slice_at(data{n}, {place}, {_LIKE[dtype]})")
        if form == "point":
            setup.append(f"point{n} = in{n}[0]")
        stored = f"point{n}" if form == "point" else f"in{n}[i]"
        loads.append(f"{stored} != 0" if dtype == torch.bool else f"np.float64(tools.widen({stored}))")
    body = as_source(program, _TEMPLATES, loads)
    for n, step in enumerate(program.results):
        dtype = dtypes[n] if dtypes else accesses[n].dtype
        assert dtype is not None
        if dtypes:
            setup.append(f"out{n} = tools.slice_at(result{n}, first, size, {_LIKE[dtype]})")
        # Through the array that was read: the compiler does not vectorise a loop over two that overlap.
        value = f"v{step}" if dtype in (torch.bool, torch.float64) else f"tools.narrow(v{step}, {_LIKE[dtype]})"
        body.append(f"{'out' if dtypes else 'in'}{n}[i] = {value}")
    parameters = [name for group in names(accesses) for name in group] + [
        f"result{n}" for n in range(len(dtypes or ()))
    ]
    lines = [
        f"def kernel(first, last, columns, {', '.join(parameters)}):",
        "  while first < last:",
        "    row, column = divmod(first, columns)",
        "    size = min(columns - column, last - first)",
        *(f"    {line}" for line in setup),
        "    for i in range(size):",
        *(f"      {line}" for line in body),
        "    first += size",
    ]
    scope: dict[str, Any] = {"np": np, "tools": tools}
    exec("\n".join(lines), scope)
    return numba.njit(nogil=True, error_model="numpy")(scope["kernel"])
