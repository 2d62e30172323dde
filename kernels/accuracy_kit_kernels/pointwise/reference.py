"""The specification of the steps, in torch's operators."""

import operator
from collections.abc import Callable, Sequence

import torch

from accuracy_kit_kernels.pointwise.operands import Counter, Operand
from accuracy_kit_kernels.pointwise.tracing import Program

_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "abs": torch.abs,
    "where": torch.where,
    "floor": torch.floor,
    "single": lambda x: x.float().double(),
    # No root of an FP32 value lies near enough to a tie for FP64's last bit to matter.
    "single_root": lambda x: x.float().double().sqrt().float().double(),
    "bits": lambda x: x.view(torch.int64),
    "from_bits": lambda x: x.view(torch.float64),
    "to_float": lambda x: x.double(),
}


def run(program: Program, operands: Sequence[Operand], shape: torch.Size, device: torch.device) -> list[torch.Tensor]:
    """The results in FP64 or bool. Numbers become tensors on the device: CUDA would divide by their reciprocal."""
    values: dict[int, torch.Tensor] = {}
    last_uses = {
        step: number
        for number, (operation, inputs) in enumerate(program.steps)
        for step in (inputs if operation in _OPERATIONS else ())
    }
    for number, (operation, inputs) in enumerate(program.steps):
        if operation == "operand":
            values[number] = _load(operands[inputs[0]], shape, device)
        elif operation == "integer":
            values[number] = torch.full((), inputs[0], dtype=torch.int64, device=device)
        else:
            values[number] = _OPERATIONS[operation](*map(values.__getitem__, inputs))
            for step in set(inputs).difference(program.results):
                if last_uses[step] == number:
                    del values[step]
    return [values[step].expand(shape).clone(memory_format=torch.contiguous_format) for step in program.results]


def _load(operand: Operand, shape: torch.Size, device: torch.device) -> torch.Tensor:
    if isinstance(operand, Counter):
        return torch.arange(shape.numel(), device=device).view(shape) * operand.stride + operand.start
    if isinstance(operand, torch.Tensor):
        return operand.detach().to(device, torch.bool if operand.dtype == torch.bool else torch.float64)
    return torch.full((), operand, dtype=torch.float64, device=device)
