"""Turn the step of a torch optimizer into three moments: it begins, its gradients are final, and it is done."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer


@dataclass
class Steps:
    begin: Callable[[Optimizer], None]
    gradients_are_final: Callable[[Optimizer], None]
    end: Callable[[Optimizer], None]
    guarded: Callable[[Callable[..., Any]], Callable[..., Any]]
    """For what the training is to call."""
    nested: list[Optimizer] = field(default_factory=list)
    """Those that were stepped within another's step."""

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_within_another_step():
            self.nested.append(optimizer)
            return None
        self.begin(optimizer)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self.gradients_are_final(optimizer)
            return None
        gradients_are_final = self.guarded(self.gradients_are_final)

        # With a closure, as under Lightning, the forward and backward happen inside the step.
        def watched(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            gradients_are_final(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def after(self, optimizer: Optimizer) -> None:
        if not _is_within_another_step():
            self.end(optimizer)


def unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out stand-ins that pass each call on."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrapped_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _is_within_another_step() -> bool:
    """Read off the stack: a counter would stay raised after a step that threw an exception."""
    steps, frame = 0, inspect.currentframe()
    while frame:  # `traceback.walk_stack` would also work out each frame's line
        steps += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return steps > 1
