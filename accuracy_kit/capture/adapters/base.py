"""The interface between the recorder and a training framework."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import patching
from accuracy_kit.capture import dtensors, launcher, modules, subclasses
from accuracy_kit.capture.events import Events
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit_kernels.digest import Shard

Piece = tuple[str, torch.Tensor | Shard]
"""A logical tensor's name, with all of it or with a box of it. Ranks that give the same box hold replicas."""
GradientSource = tuple[torch.Tensor, Callable[[torch.Tensor], Iterable[Piece]]]
"""A tensor that autograd delivers gradients to, and what cuts such a gradient into pieces."""


class UnknownInsides(Exception):
    """`claim` raises this for a training that is the adapter's, in a release or set-up that it does not know."""


class Training(NamedTuple):
    """What is known when a recording starts."""

    optimizers: Sequence[Optimizer]
    models: Mapping[str, nn.Module] | None = None
    """Those that the script gave to a Recorder, by the prefix of their names."""
    called: nn.Module | None = None
    """Without a Recorder: the module whose first forward pass is about to run."""

    @property
    def visible_models(self) -> Mapping[str, nn.Module]:
        return self.models or ({} if self.called is None else {"": self.called})

    @property
    def has_only_torch_optimizers(self) -> bool:
        return all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers)

    def parameters(self) -> list[torch.Tensor]:
        return [*parameters_of(*self.optimizers), *modules.parameters_of(self.visible_models).values()]


class Adapter:
    """One way of holding and updating weights. A subclass needs `claim` and `split`, and the rest has defaults."""

    torch_calls: Collection[str] = ("forward", "cross_entropy", "backward", "clip", "step")
    """Those of torch's calls that the recorder turns into events by itself. `watch` reports the others."""
    records_initial_optimizer_state = True
    records_exit_weights = True
    uses_global_generators = True
    """Whether to record torch's, NumPy's and Python's generators."""
    adopts_optimizers = False
    """Whether optimizers that the script makes later are its own too."""
    accumulates_gradients = False
    """Whether the framework adds up the backward passes itself, so that a script cannot discard one on purpose."""
    has_own_rates = False
    """Whether ranks optimize different parts of the model, so that their learning rates may rightly differ."""
    is_sequence_first = False
    """Whether the samples lie along the second dimension of its activations."""
    updates_together = False
    """Whether all optimizers step on the gradients of the same backward passes, so that each has one `grad` row."""

    def __init__(self, models: Mapping[str, nn.Module] | None = None) -> None:
        self.models = dict(models or {})
        self.ties = modules.ties_of(self.models)
        """Groups of names that should be one weight."""
        self.copies: Mapping[str, str] = {}
        """The names of copies of a weight, with that weight's name. A copy has a row only where it differs."""
        self.unhanded: tuple[str, ...] = ()
        """The prefixes of models that were only found. They are read only while their memory is there."""
        self.unseen: dict[str, str] = {}
        """By kind, why a part of this training cannot be recorded, and the remedy."""

    @property
    def name(self) -> str:
        return type(self).__name__

    # Is this training mine?

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        """An adapter for the training, or None if it is of another sort."""
        return None

    def optimizers(self, training: Training) -> Sequence[Optimizer]:
        """The optimizers whose steps are recorded."""
        return training.optimizers

    # Which piece of which logical tensor is this?

    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        """The pieces of a tensor that is laid out like an optimizer's parameter, such as its gradient."""
        raise NotImplementedError(f"{self.name} must define split")

    def compute_dtype(self, parameter: torch.Tensor) -> torch.dtype | None:
        """The dtype of the copy that the model computes on, if there is such a copy."""
        return None

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        """The weights that this module has just computed on, or with None those of the whole model."""
        return ()

    def rounded_by_script(self, parameters: Sequence[torch.Tensor]) -> Sequence[tuple[str, torch.Tensor, torch.Tensor]]:
        """Names, main copies and compute weights, where the script's own code rounds the one to the other."""
        return ()

    def gradient_sources(self, module: nn.Module) -> Iterable[GradientSource]:
        """Where this module's own gradients arrive. In a few steps, each module is asked as its forward pass begins."""
        return ()

    def data_among(self, module: nn.Module, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of an outermost module's inputs that are data, and not what an earlier stage computed."""
        return inputs

    def token_losses_in(self, output: Any) -> torch.Tensor | None:
        """Each token's loss, if an outermost module returns them and `cross_entropy` is never called."""
        # TRL's trainers fuse the head with the loss.
        if type(output).__name__ == "FusedCausalLMOutput" and getattr(output, "log_probs", None) is not None:
            return 0 - output.log_probs.detach()  # unlike a negation, it leaves the ignored positions at +0
        return None

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        """The `weight`, `cast_weight` or `grad` pieces of some parameters."""
        for parameter in parameters:
            if kind == "weight":
                yield from self.split(parameter, parameter)
            elif kind == "grad" and parameter.grad is not None:
                yield from self.split(parameter, parameter.grad)
            elif kind == "cast_weight" and (dtype := self.compute_dtype(parameter)):
                yield from self.split(parameter, parameter.detach().to(dtype))

    def updated_pieces(self, optimizer: Any, wanted: Collection[int]) -> Iterator[tuple[torch.Tensor, Iterable[Piece]]]:
        """The tensors that torch's optimizer updates for this one, if their `id` is wanted, each with its pieces."""
        return ((item, self.split(item, item)) for item in parameters_of(optimizer) if id(item) in wanted)

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Piece]]:
        """The pieces of the optimizer's state, each with its key, such as `exp_avg`."""
        for parameter in parameters_of(optimizer):
            for key, value in state_in(optimizer.state.get(parameter, {})):
                if value.shape == parameter.shape:
                    yield from ((key, piece) for piece in self.split(parameter, value))
                else:
                    yield from ((key, (name, value)) for name in dict(self.split(parameter, parameter)))

    def untrained(self, optimizers: Sequence[Optimizer]) -> Sequence[tuple[str, Any]]:
        """The parameters that no optimizer updates."""
        return [(name, item) for name, item in modules.parameters_of(self.models).items() if not item.requires_grad]

    def exit_weights(self, optimizers: Sequence[Optimizer]) -> Iterable[Piece]:
        """All weights and buffers, when the training is over."""
        return [*self.pieces("weight", parameters_of(*optimizers)), *self.untrained(optimizers), *self.buffers()]

    def stranded_gradients(self, optimizers: Sequence[Optimizer]) -> Iterable[Piece]:
        """The gradients that were computed, and that no optimizer receives."""
        return [(name, item.grad) for name, item in self.untrained(optimizers) if item.grad is not None]

    def elements_of(self, parameter: torch.Tensor) -> torch.Tensor:
        """The tensor in which this rank keeps a model's parameter, which may itself be empty while it is not in use."""
        return parameter

    def buffers(self) -> Iterable[Piece]:
        return modules.buffers_of(self.models)

    def buffers_are_per_rank(self) -> bool:
        """BatchNorm's statistics, for one, rightly differ from rank to rank."""
        return True

    def names(self) -> Sequence[str]:
        """The names of the weights, in the model's order."""
        return list(modules.parameters_of(self.models))

    def positions(self) -> Mapping[str, int] | None:
        """Where `names` has only this rank's stage: numbers that order each name within the whole model."""
        return None

    def stages(self) -> Mapping[str, int]:
        """The pipeline stage of each weight. A name that several stages use gets `stageN.` in front."""
        return {}

    def is_per_rank(self, name: str) -> bool:
        """Whether each rank rightly has a value of its own under this name."""
        return False

    def holds(self, module: nn.Module) -> bool:
        """Whether the module is a part of a model, or contains one."""
        whole = {id(modules.unwrapped(model)) for model in self.models.values()}
        if any(id(part) in whole for _, part in modules.modules_of({"": module})):  # usually at once
            return True
        own = {id(part) for _, part in modules.modules_of(self.models)}
        return any(id(part) in own for _, part in modules.modules_of({"": module}))

    def refresh(self, optimizers: Sequence[Optimizer]) -> None:
        """Look for parameters that were added or replaced. It is called before each recorded update."""

    # When do things happen?

    def watch(self, events: Events) -> None:
        """Arrange to report what `torch_calls` leaves out."""

    # How is a step watched, and computed again?

    def gradients_now(self, optimizers: Sequence[Optimizer]) -> tuple[Sequence[Any], Any]:
        """This rank's unclipped gradients as they lie, and the loss scale that they still carry."""
        scale = next((vars(item)["grad_scale"] for item in optimizers if "grad_scale" in vars(item)), None)
        return [piece for _, piece in self.pieces("grad", parameters_of(*optimizers))], scale

    def loss_scale(self) -> torch.Tensor | None:
        """One that the adapter does not report as an event."""
        return None

    def why_no_rehearsal(self) -> str | None:
        """A rehearsal is a further forward and backward pass before the update, which delivers no gradient."""
        return f"the adapter {self.name} cannot compute a step again"

    def rehearsing(self) -> AbstractContextManager[Any]:
        """Around a rehearsal. Whatever becomes of that, the framework then goes on as if there had been none."""
        return nullcontext()

    def gathers_weights(self) -> bool:
        """Whether a forward pass fetches them from other ranks."""
        return False

    def situation(self) -> Callable[[], None]:
        """Return what puts back all that a forward pass now reads from the framework, beside its arguments."""
        return lambda: None


@contextmanager
def without_collectives() -> Iterator[None]:
    """For calls into a framework that should need no other rank, which might not be making the same call."""

    def refuse(*_: Any, **__: Any) -> None:
        raise UnknownInsides("asking it where its tensors lie would take a collective")

    with ExitStack() as undo:
        for name in ("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "broadcast"):
            undo.enter_context(patching.wrapped(torch.distributed, name, refuse))
        yield


@contextmanager
def reading_insides() -> Iterator[None]:
    """Within `claim`: whatever goes wrong means that the release is not as the adapter knows it."""
    try:
        yield
    except (AccuracyKitError, UnknownInsides):
        raise
    except Exception as error:
        raise UnknownInsides(f"reading its parts failed with {error!r:.200}") from error


def within(context: Callable[[], Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper that makes the call in a context, such as `events.muted`."""
    with context():
        return original(*args, **kwargs)


def state_in(state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors and numbers in an optimizer's state for one of its shards, with subclasses taken apart."""
    rank, ranks = launcher.place_in_launch()
    for key, value in tensors_in("", state, numbers=True):
        if not subclasses.is_wrapped(value):
            yield key, value
            continue
        local = dtensors.local_or_itself(value)
        for name, inner in subclasses.inner_tensors(key, local):
            # What is not laid out like the shard, such as the scales of its blocks, is this rank's own.
            yield name if inner.shape == local.shape or ranks == 1 else f"{name}@rank{rank}", inner


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def flat_shards(flat: torch.Tensor, shape: Sequence[int], start: int = 0) -> Iterator[Shard]:
    """The boxes of a tensor of `shape` whose elements from `start` on, in row-major order, are `flat`."""
    shape, done, count = tuple(shape), 0, flat.numel()
    if count == math.prod(shape):
        yield Shard.whole(flat.view(shape))
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while done < count:
        position = start + done
        offset = tuple(position // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if position % stride == 0 and stride <= count - done)
        rows = min((count - done) // strides[dim], shape[dim] - offset[dim])
        yield Shard(flat[done : done + rows * strides[dim]].view(*[1] * dim, rows, *shape[dim + 1 :]), shape, offset)
        done += rows * strides[dim]
