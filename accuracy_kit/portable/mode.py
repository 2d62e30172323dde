"""Route every torch operator to its portable rule, or refuse it."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules import RULES


class PortableMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports the compiler, which takes longer than a small run.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule = RULES.get(func)
        if rule is None:
            raise PortabilityError(
                f"the operator {func} has no portable rule, so its bits may differ between machines. "
                'Avoid it, or set numerics = "native".'
            )
        return rule(*args, **kwargs) if kwargs else rule(*args)
