"""Where each of DeepSpeed's optimizers keeps its main weights and gradients, and how it takes its norm."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from accuracy_kit import patching
from accuracy_kit.capture.adapters.base import UnknownInsides, parameters_of
from accuracy_kit.capture.adapters.deepspeed import engines

_ranks: dict[int, int] = {}


class Span(NamedTuple):
    """The `count` elements of a parameter from `start` on, which lie in a main tensor from `offset` on."""

    parameter: Any
    start: int
    count: int  # type: ignore[assignment]
    offset: int


class Main(NamedTuple):
    """A tensor that torch's optimizer updates. It has a span for each parameter of its group, even an empty one."""

    tensor: torch.Tensor
    group: int
    spans: Sequence[Span]


def shape_of(parameter: Any) -> torch.Size:
    """Under ZeRO 3 a parameter is empty while it is not in use."""
    return torch.Size(vars(parameter).get("ds_shape", parameter.shape))


def _rank_in(group: dist.ProcessGroup | None) -> int:
    """A record is finished at exit, when the script may have destroyed its groups."""
    if dist.is_initialized():
        _ranks[id(group)] = dist.get_rank(group)
    return _ranks[id(group)]


def partition_of(parameter: Any, offset: int = 0) -> Span:
    """This rank's part of a parameter under ZeRO 3. The last ranks' parts end in padding."""
    size = parameter.ds_tensor.ds_numel
    start = size * _rank_in(parameter.ds_process_group)
    return Span(parameter, start, min(max(parameter.ds_numel - start, 0), size), offset)


class Storage:
    """ZeRO 0 in FP32: torch's optimizer updates the model itself. The other optimizers differ from this one."""

    has_copies = False
    """Whether the model computes on copies of the main weights."""
    is_sharded = False

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        self.inner = engines.torch_optimizer_of(engine)
        self.mains = list(self._find_mains())
        self._norm: Any = None

    def _find_mains(self) -> Iterator[Main]:
        for group, settings in enumerate(self.inner.param_groups):
            yield from (Main(item, group, _spans([item])) for item in settings["params"] if item.requires_grad)

    def first_use(self) -> tuple[Any, str]:
        """The method on entry to which the gradients are summed over the ranks, and not yet clipped."""
        return self.engine, "_take_model_step"

    def gradients(self) -> Sequence[torch.Tensor | None]:
        """One for each main tensor, laid out like it. They carry the loss scale."""
        return [main.tensor.grad for main in self.mains]

    def loss_scale(self) -> float:
        """The one that the optimizer now has."""
        return float(getattr(self.optimizer, "loss_scale", None) or 1) if self.has_copies else 1.0

    def threshold(self) -> float:
        return float(self.engine.gradient_clipping())

    def taking_norm(self, exact: Callable[[], torch.Tensor] | None) -> AbstractContextManager[Any]:
        """Around a step. `exact` gives the norm of the scaled gradients, if it is to replace DeepSpeed's."""
        self._norm = None

        def clip(original: Callable[..., Any], parameters: Any, max_norm: float, **options: Any) -> Any:
            if exact is None:
                self._norm = original(parameters, max_norm, **options)
            else:
                self._norm = exact()
                for gradient in (item.grad for item in parameters if item.grad is not None):
                    gradient.data.mul_(self.coefficient(self._norm))
            return self._norm

        return patching.wrapped(sys.modules[engines.ENGINE_MODULE], "clip_grad_norm_", clip)

    def norm(self, scale_before: float) -> torch.Tensor | None:
        """After a step, the norm that its clipping held against the threshold."""
        return None if self._norm is None else self._norm.reshape(())

    def coefficient(self, norm: torch.Tensor) -> torch.Tensor:
        """Each optimizer rounds the factor in a way of its own."""
        return (torch.full_like(norm, self.threshold()) / (norm + 1e-6)).clamp(max=1.0)


class _WithCopies(Storage):
    has_copies = True
    norm_function: str
    """What takes the norm: a function that the optimizer's module has imported, or else a method."""

    def threshold(self) -> float:
        return float(self.optimizer.clip_grad)

    def taking_norm(self, exact: Callable[[], torch.Tensor] | None) -> AbstractContextManager[Any]:
        if exact is None:
            return nullcontext()
        module = sys.modules[type(self.optimizer).__module__]
        owner = module if hasattr(module, self.norm_function) else self.optimizer
        return patching.wrapped(owner, self.norm_function, lambda *_, **__: self._as_returned(exact()))

    def _as_returned(self, norm: torch.Tensor) -> Any:
        return norm

    def norm(self, scale_before: float) -> torch.Tensor | None:
        norm = self.optimizer._global_grad_norm
        if norm is None or isinstance(norm, torch.Tensor):
            return norm if norm is None else norm.reshape(())
        return torch.tensor(norm, dtype=torch.float32 if self.is_sharded else torch.float64)

    def coefficient(self, norm: torch.Tensor) -> torch.Tensor:
        return 1.0 / ((norm + 1e-6) / self.threshold()).clamp(min=1.0)


class Fused(_WithCopies):
    """ZeRO 0 in BF16 or FP16 with FusedAdam: each group has one flat main copy."""

    norm_function = "get_global_norm"

    def _find_mains(self) -> Iterator[Main]:
        pairs = zip(self.optimizer.fp16_groups, self.optimizer.fp32_groups_flat, strict=True)
        return (Main(main, group, _spans(parameters)) for group, (parameters, main) in enumerate(pairs))

    def gradients(self) -> Sequence[torch.Tensor | None]:
        return [_joined([_gradient_or_zeros(span.parameter) for span in main.spans]) for main in self.mains]

    def _as_returned(self, norm: torch.Tensor) -> Any:
        return norm.item()


class Unfused(Fused):
    """With other optimizers, each parameter has a main copy of its own."""

    def _find_mains(self) -> Iterator[Main]:
        for group, pairs in enumerate(zip(self.optimizer.fp16_groups, self.optimizer.fp32_groups, strict=True)):
            yield from (Main(main, group, _spans([parameter])) for parameter, main in zip(*pairs, strict=True))

    def norm(self, scale_before: float) -> torch.Tensor | None:
        """This optimizer alone reports the norm with the loss scale in it."""
        norm = super().norm(scale_before)
        return None if norm is None else norm / self.loss_scale()


class Bfloat16(_WithCopies):
    """ZeRO 1 in BF16 with FP32 accumulation: each rank has all gradients, and updates one slice of each group."""

    is_sharded = True
    norm_function = "get_global_norm_of_tensors"

    def _find_mains(self) -> Iterator[Main]:
        optimizer = self.optimizer
        for group, main in enumerate(optimizer.fp32_groups_flat_partition):
            yield Main(main, group, _slice_of(_spans(optimizer.bf16_groups[group]), main, optimizer.dp_process_group))

    def gradients(self) -> Sequence[torch.Tensor | None]:
        return list(self.optimizer.fp32_groups_gradient_flat_partition)

    def coefficient(self, norm: torch.Tensor) -> torch.Tensor:
        return (self.threshold() / (norm + 1e-6)).clamp(max=1.0)


class Stages1And2(_WithCopies):
    """Each group is one flat buffer, of which each rank updates one slice."""

    is_sharded = True
    norm_function = "scaled_global_norm"

    def _find_mains(self) -> Iterator[Main]:
        optimizer = self.optimizer
        offsets = vars(optimizer).get("round_robin_bit16_offsets")  # which came with padding between parameters
        for group, main in enumerate(optimizer.single_partition_of_fp32_groups):
            spans = _spans(optimizer.round_robin_bit16_groups[group], offsets and offsets[group])
            yield Main(main, group, _slice_of(spans, main, optimizer.real_dp_process_group[group]))

    def gradients(self) -> Sequence[torch.Tensor | None]:
        if not self.optimizer.cpu_offload:
            return [_joined(self.optimizer.averaged_gradients[main.group]) for main in self.mains]
        if wait := getattr(self.optimizer, "_wait_for_offload_copies", None):
            wait()  # as the step itself does next
        return super().gradients()

    def norm(self, scale_before: float) -> torch.Tensor | None:
        """It reports the norm under the old loss scale, but clips under the one that it has just moved on to."""
        norm = super().norm(scale_before)
        return None if norm is None else norm * (scale_before / self.loss_scale())


class Stage3(_WithCopies):
    """Each parameter is cut over the ranks, and a rank's parts are laid end to end in sub-groups."""

    is_sharded = True
    norm_function = "_get_norm_groups"

    def _find_mains(self) -> Iterator[Main]:
        optimizer = self.optimizer
        for index, main in enumerate(optimizer.fp32_partitioned_groups_flat):
            parameters = optimizer.fp16_groups[index]
            offsets = list(accumulate((item.ds_tensor.ds_numel for item in parameters), initial=0))
            if offsets[-1] != main.numel():
                raise UnknownInsides(f"a sub-group has {main.numel():,} elements, and its parameters {offsets[-1]:,}")
            yield Main(main, optimizer.sub_group_to_group_id[index], list(map(partition_of, parameters, offsets)))

    def first_use(self) -> tuple[Any, str]:
        """The step begins by filling in the gradients of unused parameters."""
        return self.optimizer, "_overflow_check_and_loss_scale_update"

    def gradients(self) -> Sequence[torch.Tensor | None]:
        if self.optimizer.offload_optimizer:
            return super().gradients()
        return [_joined(self.optimizer.averaged_gradients[index]) for index in range(len(self.mains))]

    def _as_returned(self, norm: torch.Tensor) -> Any:
        """DeepSpeed goes on to take the norm of its groups' norms, which leaves a single one as it is."""
        return [norm]


_BY_CLASS: dict[str, type[Storage]] = {
    "FP16_UnfusedOptimizer": Unfused,
    "FP16_Optimizer": Fused,
    "BF16_Optimizer": Bfloat16,
    "DeepSpeedZeroOptimizer": Stages1And2,
    "DeepSpeedZeroOptimizer_Stage3": Stage3,
}


def storage_of(engine: Any) -> Storage:
    """Subclasses, such as ZenFlow's and SuperOffload's, have steps of their own. So the class must match exactly."""
    name = type(engine.optimizer).__name__
    if engine.optimizer is engines.torch_optimizer_of(engine):
        return Storage(engine)
    if name not in _BY_CLASS:
        raise UnknownInsides(f"it uses the optimizer {name}")
    storage = _BY_CLASS[name](engine)
    if not {id(main.tensor) for main in storage.mains}.issuperset(map(id, parameters_of(storage.inner))):
        raise UnknownInsides(f"its {name} updates tensors that belong to no parameter")
    return storage


def _spans(parameters: Sequence[Any], offsets: Sequence[int] | None = None) -> list[Span]:
    """Of whole parameters in one buffer. Without `offsets` they lie end to end."""
    sizes = [math.prod(shape_of(parameter)) for parameter in parameters]
    places = offsets or accumulate(sizes, initial=0)
    return [Span(item, 0, size, offset) for item, size, offset in zip(parameters, sizes, places, strict=False)]


def _slice_of(spans: Sequence[Span], main: torch.Tensor, group: dist.ProcessGroup) -> list[Span]:
    """What lies within this rank's slice of a buffer that is cut evenly."""
    first = main.numel() * dist.get_rank(group)
    cut = []
    for span in spans:
        low, high = max(span.offset, first), min(span.offset + span.count, first + main.numel())
        cut.append(Span(span.parameter, low - span.offset, max(high - low, 0), low - first))
    return cut


def _gradient_or_zeros(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch._utils._flatten_dense_tensors([tensor.detach() for tensor in tensors])
