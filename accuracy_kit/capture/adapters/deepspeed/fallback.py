"""Record a DeepSpeed set-up that the adapter does not know: each rank's tensors as they lie, in the engine's steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import Events, Piece, Training, parameters_of
from accuracy_kit.capture.adapters.by_rank import ByRank, readable
from accuracy_kit.capture.adapters.deepspeed import engines
from accuracy_kit.capture.adapters.plain_torch import PlainTorch


class _EngineSteps:
    """Stands for an engine's torch optimizer, which steps once for each group and not at all after an overflow."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.inner = engine, engines.torch_optimizer_of(engine)
        self.read_groups()

    def read_groups(self) -> None:
        """ZeRO 3 takes its flat tensors out of the groups between steps."""
        hidden = vars(self.engine.optimizer).get("fp32_partitioned_groups_flat", [])
        self.param_groups = [*map(dict, self.inner.param_groups), {"params": list(hidden)}]

    @property
    def state(self) -> Any:
        return self.inner.state

    def register_step_pre_hook(self, hook: Any) -> AbstractContextManager[None]:
        """The recorder hears of these steps from `watch`."""
        return nullcontext()

    register_step_post_hook = register_step_pre_hook


class EnginesByRank(ByRank):
    adopts_optimizers = False

    def __init__(self, training: Training, found: Sequence[Any], problem: str) -> None:
        others = engines.other_optimizers(training, found)
        models = training.models
        if models is None:
            owners = [*found, *modules.owners_of(parameters_of(*others))]
            models = {f"model{index}." if len(owners) > 1 else "": owner for index, owner in enumerate(owners)}
        self._received: dict[int, torch.Tensor] = {}
        self._engines: list[Any] = list(map(_EngineSteps, found))
        unwrapped = {prefix: engines.model_in(model) for prefix, model in models.items()}
        super().__init__(Training(others, unwrapped), "DeepSpeed", problem)
        self.refresh(self.optimizers(training))

    def optimizers(self, training: Training) -> Sequence[Optimizer]:
        return [*self._engines, *super().optimizers(training)]

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        if kind != "grad" or not self._received:
            return super().pieces(kind, parameters)
        received = {id(item): item for item in parameters if id(item) in self._received}
        pieces = (piece for key, item in received.items() for piece in self.split(item, self._received[key]))
        return iter(readable(pieces))

    def untrained(self, optimizers: Sequence[Any]) -> Sequence[Any]:
        """Under ZeRO 3, a parameter's elements are in its partition."""
        held = PlainTorch.untrained(self, optimizers)
        return readable((name, vars(item).get("ds_tensor", item)) for name, item in held)

    def watch(self, events: Events) -> None:
        for steps in self._engines:
            events.wrap(steps.engine, "_take_model_step", partial(self._step, events, steps))

    def _step(self, events: Events, steps: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps.read_groups()
        with steps.inner.register_step_pre_hook(events.guarded(self._keep_gradients)):
            result = original(*args, **kwargs)
        events.before_update(steps)
        self._received = {}
        events.after_update(steps)
        return result

    def _keep_gradients(self, inner: Optimizer, *_: Any) -> None:
        self._received |= {id(item): item.grad.clone() for item in parameters_of(inner) if item.grad is not None}
