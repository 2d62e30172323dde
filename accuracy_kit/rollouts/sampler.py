"""Hear a model being sampled from, in any process: a call on tokens, and a draw from what it returned."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from accuracy_kit import patching
from accuracy_kit.capture import graphs, modules, patches
from accuracy_kit.capture.shield import Shield
from accuracy_kit.rollouts import draws, lines, routing, trl
from accuracy_kit.rollouts.calls import Chain, Feed, by_position, is_plain, logits_in
from accuracy_kit.rollouts.draws import Manner
from accuracy_kit.rollouts.generations import Call, Generation
from accuracy_kit.rollouts.mailbox import Outbox, new_session
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_LOGITS = 1 << 26


class _Thread(threading.local):
    def __init__(self) -> None:
        self.chain = Chain()
        self.call: Call | None = None
        self.generation: Generation | None = None
        self.spacing = 0.0
        self.probe = ExitStack()


class Trainer(Protocol):
    """What follows the training, in a process that has one."""

    def on_engine(self, called: Sequence[nn.Module]) -> int | None:
        """These modules are sampled from. Return the policy's step, if they are its own."""

    def is_here(self) -> bool:
        """Whether it is this thread's."""

    def on_call(self, chain: Chain, output: Any) -> None: ...

    def on_draw(self, feed: Feed) -> None: ...


class Sampler:
    def __init__(self, run: Path, shield: Shield) -> None:
        self.outbox, self.shield = Outbox(run), shield
        self._trainer: Trainer | None = None
        self._thread, self._undo = _Thread(), ExitStack()
        self._probed: set[int] = set()
        self._follows_routing = False

    def start(self) -> None:
        patching.unseen_by_compiler(_multinomial)
        for owner in (torch, torch.Tensor):
            self._undo.enter_context(patching.wrapped(owner, "multinomial", _multinomial))
        trl.follow(self.outbox, self.shield, self._undo)
        patches.listen(self)
        self._undo.callback(patches.stop_listening, self)

    @contextmanager
    def heard_by(self, trainer: Trainer) -> Iterator[None]:
        before, self._trainer = self._trainer, trainer
        try:
            yield
        finally:
            self._trainer = before

    def on_engine(self, called: Sequence[nn.Module]) -> int | None:
        return self._trainer.on_engine(called) if self._trainer else None

    def close(self) -> None:
        self._thread.probe.close()
        self._undo.close()
        patches.thread.is_decoding, patches.State.sampled_within = False, frozenset()

    def on_backward(self, _: Any) -> None:
        if self._thread.generation and not graphs.is_capturing():
            self.shield.run(self.flush)
        self._thread.call = self._thread.generation = None
        self._thread.chain = Chain()

    def after_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        routing.end_call()
        patches.thread.is_decoding = False
        if not graphs.is_capturing():
            self.shield.run(self._after_call, module, args, kwargs, output)

    def after_draw(self, chances: Any, picks: Any) -> None:
        if patches.thread.in_module and (torch.is_grad_enabled() or not self._hears_the_drawer()):
            return
        if self._thread.call and not graphs.is_capturing():
            self.shield.run(self._after_draw, chances, picks)

    def _hears_the_drawer(self) -> bool:
        """The loop is within some module's `forward`. From now on, the calls of the model that it runs are heard."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            is_candidate = code.co_varnames[:1] == ("self",) and code.co_argcount
            if is_candidate and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                models = set(map(id, owner.children() if code.co_name == "forward" else [owner, *owner.children()]))
                is_known = models <= patches.State.sampled_within
                patches.State.sampled_within |= models
                return is_known
        return False

    @unintercepted
    def _after_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        thread = self._thread
        thread.probe.close()
        if thread.chain.add(module, args, kwargs):
            before, thread.call = thread.call, None
            if before and thread.chain.feed and not torch.is_grad_enabled():
                self._infer_draw(before, thread.chain.feed, module)
        if self._trainer:
            self._trainer.on_call(thread.chain, output)
        if (feed := thread.chain.feed) is None or (logits := logits_in(output, feed)) is None:
            return
        if len(logits) * logits.shape[-1] <= _MOST_LOGITS:
            last, fed = by_position(logits.detach())[:, -1].clone(), feed.ids[:, -2:].clone()
            routes = routing.routes(*feed.ids.shape)
            thread.call = Call(feed, fed, thread.chain.called, last, weakref.ref(logits), routes)
            patches.thread.is_decoding = bool(thread.generation and thread.generation.surely_goes_on(thread.call))

    def _infer_draw(self, before: Call, feed: Feed, module: nn.Module) -> None:
        """An argmax, with noise or without, is not heard. What the model is fed next shows what was chosen."""
        (rows, length), earlier = feed.ids.shape, before.feed.ids.shape
        if module is not before.called[0]() or rows != earlier[0] or length not in (1, earlier[1] + 1):
            return
        if length == 1 and earlier[1] == 1 and self._thread.generation is None and not feed.has_state:
            return
        picks = feed.ids[:, -1].to(before.last.device, torch.int64)
        follows = length == 1 or torch.equal(feed.ids[:, -2], before.fed[:, -1])
        if follows and bool(((picks >= 0) & (picks < before.last.shape[1])).all()):
            self._post_draw(before, None, picks)

    @unintercepted
    def _after_draw(self, chances: Any, picks: Any) -> None:
        call = self._thread.call
        if not (call and call.modules and is_plain(chances) and is_plain(picks)):
            return
        (rows, vocabulary), device = call.last.shape, call.last.device
        if picks.numel() != rows or chances.shape[:-1].numel() != rows or chances.shape[-1] > vocabulary:
            return
        if self._post_draw(call, chances.detach().reshape(rows, -1).to(device), picks.reshape(-1).to(device)):
            self._thread.call = None
            if self._trainer:
                self._trainer.on_draw(call.feed)

    def _post_draw(self, call: Call, chances: torch.Tensor | None, picks: torch.Tensor) -> bool:
        """Return False if the chances have nothing to do with the call."""
        generation = self._thread.generation
        if chances is None or not (generation and generation.surely_goes_on(call)):
            self.flush()
            if not (generation and generation.goes_on(call)):
                generation = self._thread.generation = self._open(call, chances)
        if generation and not (generation.add(call, chances, picks) and self._trainer and self._trainer.is_here()):
            self.flush()
        return generation is not None

    @unintercepted
    def flush(self) -> None:
        """Post this thread's draws. Only a trainer's may wait, since it is heard before it uses them."""
        if generation := self._thread.generation:
            self.outbox.post(*(event | {"spacing": self._thread.spacing} for event in generation.events()))

    def _open(self, call: Call, chances: torch.Tensor | None) -> Generation | None:
        text, (rows, length) = call.feed.text(), call.feed.ids.shape
        ends = np.full(rows, length - 1)
        if (whole := call.whole()) is not None and whole.ndim == 3 and whole.shape[1] == length > 1:
            ends -= text.kept[:, ::-1].argmax(1)
            if chances is not None and chances.shape[1] == whole.shape[2]:
                ends = draws.place_of(whole.detach(), chances, ends)
            if (ends < length - 1).any():
                call.last, call.routes = whole.detach()[range(rows), ends.tolist()], (None, 0)
        if (manner := Manner(None, False) if chances is None else draws.manner_of(call.last, chances)) is None:
            return None
        kept = text.kept & (np.arange(length) <= ends[:, None])
        weights = modules.parameters_of({f"part{n}." * bool(n): part for n, part in enumerate(call.modules)})
        step = self.on_engine(call.modules)
        edges = lines.edges_of(weights.items()) if step is None else None
        parts = [part for module in call.modules for part in module.modules()]
        number, model = new_session(), id(call.modules[0])
        self.outbox.post(
            {
                "session": number,
                "prompts": [ids[own].tolist() for ids, own in zip(text.ids, kept, strict=True)],
                "pads": kept.argmax(1).tolist(),
                "lacks_context": call.feed.width > length or (length == 1 and call.feed.has_state),
                "vocabulary": call.last.shape[1],
                "modules": [id(modules.unwrapped(module)) for module in call.modules],
                "step": step,
                "weights": edges and self.outbox.post_weights(edges),
                "spacing": lines.spacing_of([call.last, *weights.values()]),
                "has_dropout": any(isinstance(part, nn.Dropout) and part.training and part.p for part in parts),
            }
        )
        if model not in self._probed:
            self._get_to_know(call.modules)
        is_at_the_end = bool((ends == length - 1).all())
        key = text.positions_key if is_at_the_end else None
        return Generation(number, model if is_at_the_end else 0, manner, key, rows)

    def _get_to_know(self, model: Sequence[nn.Module]) -> None:
        """Autocast may be switched on within its forward pass, so the next one is watched for its formats."""
        thread = self._thread
        self._probed.add(id(model[0]))

        def note_format(_: nn.Module, output: Any) -> None:
            if type(output) is torch.Tensor and output.is_floating_point():
                thread.spacing = max(thread.spacing, lines.spacing_of([output]))

        thread.probe.enter_context(patches.hearing_outputs(self.shield.guarded(note_format)))
        if not self._follows_routing and routing.has_experts(model):
            self._follows_routing = True
            routing.follow(self._undo)


def _multinomial(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    picks = original(*args, **kwargs)
    if not torch.compiler.is_compiling():
        patches.tell("after_draw", args[0] if args else kwargs.get("input"), picks)
    return picks


active: Sampler | None = None


@contextmanager
def following(run: Path, shield: Shield) -> Iterator[Sampler]:
    """The process's one sampler, which is started unless it runs already."""
    global active
    if active and active.outbox.run == run:
        yield active
        return
    before, sampler = active, Sampler(run, shield)
    active = sampler
    sampler.start()
    try:
        yield sampler
    finally:
        sampler.close()
        active = before
