"""Elementwise formulas in FP64, written once and compiled for each back end.

    halved = compute(half, [x], torch.float32)    # def half(x): return x * 0.5

Tensors broadcast and are widened exactly. Each result is rounded once, as `grid.narrow` does. A
formula is compiled for as long as it is the same object, so do not make it anew for each call.
"""

import struct
from collections.abc import Sequence

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import reference
from accuracy_kit_kernels.pointwise.operands import Access, Counter, Operand, Plan, sharing
from accuracy_kit_kernels.pointwise.tracing import Formula, Value, trace

__all__ = ["Counter", "Formula", "Operand", "Value", "compute", "compute_all", "update"]

_COMPILED = (torch.float32, torch.bfloat16, torch.float64, torch.bool)
# On the CPU, torch's operators finish smaller tensors long before Numba has compiled.
_WORTH_COMPILING = 1 << 17


def compute(
    formula: Formula, operands: Sequence[Operand], dtype: torch.dtype, *, backend: str | None = None
) -> torch.Tensor:
    return compute_all(formula, operands, [dtype], backend=backend)[0]


def compute_all(
    formula: Formula, operands: Sequence[Operand], dtypes: Sequence[torch.dtype], *, backend: str | None = None
) -> list[torch.Tensor]:
    """The results lie in memory as the first operand of their shape does, which is what torch's operators do."""
    shape, device = _extent(operands)
    model = next((item for item in operands if isinstance(item, torch.Tensor) and item.shape == shape), None)
    if model is not None and not model.is_contiguous() and not any(isinstance(item, Counter) for item in operands):
        order = sorted(range(len(shape)), key=torch.empty_like(model, device="meta").stride, reverse=True)
        if order != sorted(order):
            permuted = [
                item[(None,) * (len(shape) - item.ndim)].permute(order) if isinstance(item, torch.Tensor) else item
                for item in operands
            ]
            results = _run(formula, permuted, dtypes, *_extent(permuted), backend)
            return [result.movedim(sorted(order), order) for result in results]
    return _run(formula, operands, dtypes, shape, device, backend)


def update(
    formula: Formula, targets: Sequence[torch.Tensor], operands: Sequence[Operand], *, backend: str | None = None
) -> None:
    """Replace the targets, which have one shape, by `formula(*targets, *operands)`. Autograd does not hear of it."""
    everything = [*targets, *operands]
    shape, device = _extent(everything)
    if any(target.shape != shape or target.device != device for target in targets):
        raise ValueError(f"results of shape {tuple(shape)} on {device} do not fit their targets")
    is_plain = all(target.is_contiguous() and target.dtype in _COMPILED for target in targets)
    if is_plain and _is_compiled(shape, device, backend):
        plan = _plan(everything, shape, device)
        backends.load(__name__, device, backend).run(trace(formula, len(everything)), plan, None, device)
        return
    results = compute_all(formula, everything, [target.dtype for target in targets], backend=backend)
    for target, result in zip(targets, results, strict=True):
        target.data.copy_(result)


def _extent(operands: Sequence[Operand]) -> tuple[torch.Size, torch.device]:
    first, *others = (item for item in operands if isinstance(item, torch.Tensor))
    shape, device = first.shape, first.device
    for other in others:
        if other.shape != shape:
            shape = torch._C._infer_size(shape, other.shape)
        if not other.is_cpu:
            device = other.device
    if any(tensor.device != device and tensor.ndim for tensor in (first, *others)):
        raise RuntimeError(f"expected all tensors on one device, but found {device} and another")
    return shape, device


def _is_compiled(shape: torch.Size, device: torch.device, backend: str | None) -> bool:
    least = _WORTH_COMPILING if backend is None and device.type == "cpu" else 1
    return shape.numel() >= least and backends.resolve(device, backend) != "reference"


def _run(
    formula: Formula,
    operands: Sequence[Operand],
    dtypes: Sequence[torch.dtype],
    shape: torch.Size,
    device: torch.device,
    backend: str | None,
) -> list[torch.Tensor]:
    program = trace(formula, len(operands))
    if _is_compiled(shape, device, backend):
        results = [
            torch.empty(shape, dtype=dtype if dtype in _COMPILED else torch.float32, device=device) for dtype in dtypes
        ]
        backends.load(__name__, device, backend).run(program, _plan(operands, shape, device), results, device)
    else:
        results = reference.run(program, operands, shape, device)
    return [
        result if result.dtype == dtype else narrow(result, dtype, backend=backend)
        for result, dtype in zip(results, dtypes, strict=True)
    ]


def _plan(operands: Sequence[Operand], shape: torch.Size, device: torch.device) -> Plan:
    accesses, arguments, columns = [], list[torch.Tensor | int](), shape.numel()
    for item in operands:
        if isinstance(item, Counter):
            accesses.append(Access("counter"))
            arguments += item
        elif not isinstance(item, torch.Tensor):
            accesses.append(Access("number"))
            arguments += struct.unpack("q", struct.pack("d", item))
        else:
            if item.device != device or item.dtype not in _COMPILED:
                item = item.to(device, item.dtype if item.dtype in _COMPILED else torch.float64)
            if item.shape != shape and (shared := sharing(item, shape)):
                accesses.append(Access(shared[0], item.dtype))
                arguments += (item.contiguous(), *shared[1:])
                columns = shape[-1] if item.numel() > 1 else columns
            else:
                accesses.append(Access("full", item.dtype))
                arguments.append((item if item.shape == shape else item.expand(shape)).contiguous())
    return Plan(tuple(accesses), arguments, shape.numel() // columns, columns)
