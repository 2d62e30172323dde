"""LSTM, GRU and plain RNN, spelled out in operators that have rules. torch would pick cuDNN, oneDNN or a fused cell.

The recurrence runs in FP32, and only what is returned is rounded to the input's dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from accuracy_kit.portable.rules.registry import aten, require

Tensors = Sequence[torch.Tensor]
State = torch.Tensor | Tensors
Cell = Callable[[torch.Tensor, torch.Tensor, Tensors], Tensors]
"""From the input's share of the gates, the hidden state's share and the state, to the next state."""


def _lstm(of_input: torch.Tensor, of_hidden: torch.Tensor, state: Tensors) -> Tensors:
    admit, keep, candidate, emit = (of_input + of_hidden).chunk(4, 1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(of_input: torch.Tensor, of_hidden: torch.Tensor, state: Tensors) -> Tensors:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    input_gates, input_candidate = of_input.split(sizes, 1)
    hidden_gates, hidden_candidate = of_hidden.split(sizes, 1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _plain(activation: Callable[..., torch.Tensor], of_input: torch.Tensor, of_hidden: torch.Tensor, _: Any) -> Tensors:
    return [activation(of_input + of_hidden)]


def _parts(state: State) -> Tensors:
    return [state] if isinstance(state, torch.Tensor) else state


def _widened(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    others = {item.dtype for item in tensors if item is not None} - {dtype}
    require(not others, f"a recurrent layer with an input of {dtype} got weights or a state of {others}")
    return [None if item is None else item.to(torch.promote_types(dtype, torch.float32)) for item in tensors]


def _step(cell: Cell, x: torch.Tensor, state: State, *weights: torch.Tensor | None) -> State:
    """`nn.LSTMCell` and its kin."""
    parts = _widened(_parts(state), x.dtype)
    require(
        all(part.ndim == 2 and part.shape == (len(x), parts[0].shape[1]) for part in parts),
        f"a state of {[list(part.shape) for part in parts]} does not fit an input of {list(x.shape)}",
    )
    wide, input_weight, hidden_weight, input_bias, hidden_bias = _widened([x, *weights, None, None][:5], x.dtype)
    of_input = functional.linear(wide, input_weight, input_bias)
    of_hidden = functional.linear(parts[0], hidden_weight, hidden_bias)
    results = [part.to(x.dtype) for part in cell(of_input, of_hidden, parts)]
    return results[0] if isinstance(state, torch.Tensor) else tuple(results)


def _sweep(
    cell: Cell, rows: torch.Tensor, sizes: list[int], state: Tensors, weights: Tensors, has_biases: bool, order: int
) -> tuple[torch.Tensor, Tensors]:
    """Run one layer in one direction. Step t has the first `sizes[t]` sequences, and the others keep their state."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    is_projected = len(weights) % 2
    outputs = []
    for of_input in functional.linear(rows, weights[0], input_bias).split(sizes)[::order]:
        size = len(of_input)
        is_whole = size == len(state[0])
        active = state if is_whole else [part[:size] for part in state]
        hidden, *rest = cell(of_input, functional.linear(active[0], weights[1], hidden_bias), active)
        active = [functional.linear(hidden, weights[-1]) if is_projected else hidden, *rest]
        outputs.append(active[0])
        state = active if is_whole else [torch.cat([new, old[size:]]) for new, old in zip(active, state, strict=True)]
    return torch.cat(outputs[::order]), state


def _layers(cell: Cell, rows: torch.Tensor, sizes: list[int], state: State, *settings: Any) -> tuple[torch.Tensor, ...]:
    weights, has_biases, layers, dropout, train, is_bidirectional = settings
    dtype, orders = rows.dtype, (1, -1) if is_bidirectional else (1,)
    sweeps = layers * len(orders)
    require(sizes, "a recurrent layer needs a sequence of at least one step")
    require(
        all(part.shape[:2] == (sweeps, sizes[0]) for part in _parts(state)),
        f"the state of {sweeps} layers and directions and {sizes[0]} sequences has another shape",
    )
    rows, *weights = _widened([rows, *weights], dtype)
    firsts = list(zip(*(part.unbind() for part in _widened(_parts(state), dtype)), strict=True))
    each, lasts = len(weights) // sweeps, list[Tensors]()
    for layer in range(layers):
        rows = torch.dropout(rows, dropout, train) if layer else rows
        outputs = []
        for number, order in enumerate(orders, layer * len(orders)):
            own = weights[number * each : (number + 1) * each]
            output, last = _sweep(cell, rows, sizes, firsts[number], own, has_biases, order)
            outputs.append(output)
            lasts.append(last)
        rows = torch.cat(outputs, 1)
    return rows.to(dtype), *(torch.stack(parts).to(dtype) for parts in zip(*lasts, strict=True))


def _packed(cell: Cell, rows: torch.Tensor, sizes: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    return _layers(cell, rows, sizes.tolist(), *settings)


def _padded(cell: Cell, x: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    *shared, is_batch_first = settings
    x = x.transpose(0, 1) if is_batch_first else x
    rows, *state = _layers(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *shared)
    result = rows.unflatten(0, x.shape[:2])
    return result.transpose(0, 1) if is_batch_first else result, *state


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_plain, torch.tanh),
    "rnn_relu": partial(_plain, torch.relu),
}
RECURRENT: dict[Any, Callable[..., Any]] = {}
for _name, _cell in _CELLS.items():
    RECURRENT[getattr(aten, _name).input] = partial(_padded, _cell)
    RECURRENT[getattr(aten, _name).data] = partial(_packed, _cell)
    RECURRENT[getattr(aten, f"{_name}_cell").default] = partial(_step, _cell)
