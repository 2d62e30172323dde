"""Judge each step before its update, in each rank, while the weights are still those that met it."""

import dataclasses
import math
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from accuracy_kit import patching
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import held_in
from accuracy_kit.checks import GRADIENT_NORM, LOSS, Rise, Trend
from accuracy_kit.watch import accounts
from accuracy_kit.watch.accounts import Account
from accuracy_kit.watch.diary import Diary
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.inquiry import Inquiry, batch_of
from accuracy_kit.watch.meeting import Meeting
from accuracy_kit.watch.norms import Norm, values_of
from accuracy_kit.watch.plan import NON_FINITE, SPIKE, UNREPEATABLE, Plan
from accuracy_kit.watch.replay.tape import Pass
from accuracy_kit.watch.skips import Skips
from accuracy_kit.watch.stretches import Stretches
from accuracy_kit.watch.taping import Taping
from accuracy_kit_kernels.dispatch import unintercepted

_CALIBRATIONS = (2, 3)
"""The steps after a start that show what repeats."""
_CALM = 10
"""So many healthy updates in a row end an incident."""
_MOST_SKIPS = 50
_TURN = 3
"""For how many updates a new epoch or teacher may show, since loaders fetch ahead."""


class Sentinel(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._plan, self._process = Plan.given(), os.getpid()
        self._start, self._step = recording.steps, recording.steps + 1
        self._meeting = Meeting(recording.rank, recording.ranks)
        self._diary = Diary(recording, self._plan)
        self._endings, self._patches = ExitStack(), ExitStack()
        self._endings.callback(self._diary.close)
        recording.shield.on_failure = partial(self._give_up, recording.shield.on_failure)
        self._taping = Taping(recording)
        recording.bus.add(self._taping)
        self._patches.callback(self._taping.close)
        for owner, name in ((DataLoader, "__iter__"), (torch.nn.Module, "load_state_dict")):
            self._patches.enter_context(patching.wrapped(owner, name, self._turn))
        self._patches.enter_context(patching.wrapped(Join, "__exit__", self._run_out))
        self._inquiry = Inquiry(recording, self._taping, self._meeting)
        if not self._plan.explained_step:
            self._endings.callback(Stretches(recording, self._plan, self._diary, self._is_sound).close)
        self._trends: dict[tuple[int, str], Trend] = {}
        for values in self._diary.earlier():
            for what, value in values.items():
                self._trend(0, what).add(value)
        self._measured: tuple[Norm, Any] | None = None
        self._given_up = Skips()
        self._has_news = self._has_judged = self._is_late = self._is_closing = False
        self._ongoing: set[str] = set()
        self._fault: tuple[int | None, str | None] | None = None
        """That of the latest recheck. It is told again only after a clean one."""
        self._counts: dict[int, int] = {}
        self._count = self._calm = self._skips = self._turning = 0
        self._begin_step()

    def close(self) -> None:
        with self._patches:
            if self._process == os.getpid():
                self.recording.shield.run(self._look_last)
                self._endings.close()

    def _look_last(self) -> None:
        """Many scripts end at a NaN by themselves, before any update."""
        self._is_closing = True
        self._taping.add_abandoned_loss()
        if self._taping.passes and not self._plan.explained_step and not self._is_known(NON_FINITE):
            self._meeting.go_alone()
            self._is_due, self._trends = False, {}
            self._judge(0)

    def _give_up(self, earlier: Callable[[], None]) -> None:
        """The patches stay, and pass everything on, since the failure may have come in their midst."""
        earlier()
        for ending in (self._meeting.leave, self._endings.close):
            with suppress(Exception):
                ending()

    def _is_sound(self) -> bool:
        return NON_FINITE not in self._ongoing and not self._taping.has_graphs

    def _trend(self, optimizer: int, what: str) -> Trend:
        return self._trends.get((optimizer, what)) or self._trends.setdefault((optimizer, what), Trend(what))

    def _turn(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An epoch begins, or a model such as a teacher gets other weights."""
        self._turning = _TURN
        return original(*args, **kwargs)

    def _run_out(self, original: Callable[..., Any], /, *args: Any) -> Any:
        """With uneven inputs this rank now takes no step while the others do, so they must not wait for it."""
        with suppress(RuntimeError):
            self._meeting.leave()
        return original(*args)

    def _begin_step(self) -> None:
        step, plan = self._step, self._plan
        if plan.explained_step:
            is_due = step in (plan.explained_step - 1, plan.explained_step)
        else:
            is_due = bool(plan.recheck_every) and step % plan.recheck_every == 0
        is_due |= step - self._start in _CALIBRATIONS and bool(plan.recheck_every)
        can_repeat = not self.recording.adapter.why_no_rehearsal() and not self._inquiry.failure
        self._is_due = is_due and NON_FINITE not in self._ongoing
        self._taping.wants_oddities = can_repeat and not self._ongoing
        self._taping.has_backward = self._inquiry.wants_backward
        self._taping.begin_step(self._is_due and can_repeat)
        self._has_judged = False

    def on_inputs(self, _: Any) -> None:
        """A script that skips every update from some step on would otherwise never be judged again."""
        taping, given_up = self._taping, self._given_up
        if given_up.is_update_overdue() and not self._plan.explained_step and not self._is_known(NON_FINITE):
            norm = given_up.norm_among(taping.passes)
            if norm is not None or taping.abandoned_losses() or not math.isfinite(sum(taping.losses)):
                self._ongoing.add(NON_FINITE)
                self._tell_alone("losses or gradients are not finite, and the script no longer updates the weights")

    def _tell_alone(self, message: str) -> None:
        incident = Incident(NON_FINITE, self._step, message, self.recording.rank)
        self._diary.tell(incident, is_writer=True)
        if self._diary.stops_for(incident):
            self._diary.stop()

    def on_other_update(self, optimizer: Optimizer) -> None:
        """Passes that ran only its modules are no part of the open step."""
        its = set(map(id, parameters_of(optimizer)))
        called = (call.function for taped in self._taping.passes for call in taped.calls)
        if not any(isinstance(item, torch.nn.Module) and its.isdisjoint(map(id, item.parameters())) for item in called):
            self._taping.take()
            self._has_news, self._measured = False, None

    # The gradients, before they are clipped.

    def on_any_backward(self) -> None:
        if self._measured:
            self._given_up.note(self._measured[0].total())
        self._has_news, self._measured = True, None

    on_replay = on_any_backward

    def on_clip(self, parameters: Sequence[torch.Tensor], threshold: float, norm: Any, scaler: Any) -> None:
        if self._measured is None and not self._has_judged_all():
            is_of_all = type(norm) is torch.Tensor and len(parameters) >= len(parameters_of(*self.recording.optimizers))
            if is_of_all:
                self._measured, self._count = (Norm([norm]), None), sum(item.grad is not None for item in parameters)
            else:
                self._measure()

    def _has_judged_all(self) -> bool:
        return self._has_judged and not self._has_news and not self._taping.passes

    @unintercepted
    def _measure(self) -> None:
        gradients, scale = self.recording.adapter.gradients_now(self.recording.optimizers)
        tensors = [local for item in gradients if item is not None and (local := values_of(held_in(item))) is not None]
        self._measured, self._count = (Norm.of(tensors), scale), len(tensors)

    def on_gradients(self) -> None:
        self._judge(0)

    def before_update(self, optimizer: Optimizer) -> None:
        self._judge(self.recording.optimizers.index(optimizer))

    def on_norm(self, norm: torch.Tensor) -> None:
        self._diary.note_norm(norm)

    def after_update(self) -> None:
        if not self._has_judged:  # the update ran in a CUDA graph
            self._judge(0)
        self._has_news, self._measured = False, None
        self._taping.take()
        if NON_FINITE in self._plan.stop_on:
            self._check_weights()
        if self.recording.steps >= self._step:
            self._diary.end_step(self._step, self._inquiry)
            self._step = self.recording.steps + 1
            self._begin_step()

    @unintercepted
    def _check_weights(self) -> None:
        """An optimizer can spoil them from sound gradients, and a save would come before the next step."""
        pieces = self.recording.adapter.pieces("weight", parameters_of(*self.recording.optimizers))
        tensors = [local for _, piece in pieces if (local := values_of(held_in(piece))) is not None]
        if math.isnan(Norm.of(tensors).total()):
            self._tell_alone("the update has made NaNs of some weights, although the gradients were finite")

    # The judgement.

    def _judge(self, optimizer: int) -> None:
        if self._has_judged_all():
            return
        if self._measured is None:
            self._measure()
        assert self._measured
        has_abandoned = self._taping.add_abandoned_loss()
        (norms, scale), (passes, losses, has_overflowed) = self._measured, self._taping.take()
        self._diary.before_update(self._step)
        self._has_judged, self._has_news, self._measured = True, False, None
        obstacle = self._inquiry.obstacle(passes, has_overflowed)
        if has_abandoned and self._inquiry.needs_peers:
            obstacle = obstacle or "the script left the backward pass out, so the ranks cannot compute it together"
        batches = [taped.batch for taped in passes]
        size = sum(batch.numel() for batch in batches if batch is not None) or 1
        if self._counts.setdefault(optimizer, self._count) != self._count:
            self._counts[optimizer], self._turning = self._count, _TURN
        values = {GRADIENT_NORM: norms.total() / float(1 if scale is None else scale)}
        values |= {LOSS: sum(losses)} if losses else {}
        self._add_skipped(values, passes)
        symptom, rise, is_skipped = self._symptom(optimizer, values, size)
        is_forced = self._step == self._plan.explained_step
        if is_forced and not symptom and self._plan.rise:
            symptom, rise = SPIKE, Rise(*self._plan.rise)
        is_new = bool(symptom) and (is_forced or not self._plan.explained_step) and not self._is_known(symptom)
        self._meeting.next_update()
        flags = [is_new, self._is_due and not is_skipped, bool(symptom)]
        agreed = self._meeting.any_of(*flags)
        is_alarmed, is_due, is_unwell = agreed or flags
        incident = None
        if is_alarmed or is_due:
            account = self._account(symptom if is_new else None, rise, values, losses)
            incident = self._inquire(passes, account, obstacle, is_alarmed, agreed is not None)
        self._calm, self._turning = 0 if is_unwell else self._calm + 1, max(self._turning - 1, 0)
        if self._calm >= _CALM:
            self._ongoing.clear()
        for what, value in () if is_skipped else values.items():
            self._trend(optimizer, what).add(value, size, is_usual=not incident and not self._ongoing)
        self._diary.note(values, optimizer)

    def _add_skipped(self, values: dict[str, float], passes: list[Pass]) -> None:
        """These gradients are finite only since the script threw earlier ones away."""
        skipped, is_sound = self._given_up.take(passes), math.isfinite(values[GRADIENT_NORM])
        if is_sound and skipped is not None:
            values[GRADIENT_NORM] = skipped
        is_spoiled = not all(map(math.isfinite, values.values()))
        self._is_late = is_sound and is_spoiled and len(passes) > 1 and not self._is_closing

    def _is_known(self, symptom: str | None) -> bool:
        return symptom in self._ongoing or NON_FINITE in self._ongoing

    def _symptom(self, optimizer: int, values: dict[str, float], size: int) -> tuple[str | None, Rise | None, bool]:
        """And whether a loss scaler will skip the step, which is its normal work."""
        if not all(map(math.isfinite, values.values())):
            scale, self._skips = self._taping.scale, self._skips + 1
            scale = self.recording.adapter.loss_scale() if scale is None else scale
            may_shrink = scale is not None and float(scale) > 1 and self._skips < _MOST_SKIPS
            is_skipped = may_shrink and not math.isnan(values.get(LOSS, 0))
            return None if is_skipped else NON_FINITE, None, is_skipped
        self._skips = 0
        rises = filter(None, (self._trend(optimizer, what).rise(value, size) for what, value in values.items()))
        rise = max(rises, key=lambda rise: rise.excess, default=None)
        return SPIKE if rise else None, rise, False

    def _account(
        self, symptom: str | None, rise: Rise | None, values: dict[str, float], losses: list[float]
    ) -> Account:
        if rise:
            message = f"the {rise.what} is {rise.value:.4g}, where it was about {rise.usual:.4g}"
        else:
            message = " and ".join(
                f"the {what} is {value}" for what, value in reversed(values.items()) if not math.isfinite(value)
            )
        device = self.recording.device
        card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        return {
            "rank": self.recording.rank,
            "host": socket.gethostname(),
            "device": f"{device} ({card.name}, GPU-{card.uuid})" if card else str(device),
            "symptom": symptom,
            "message": message,
            "rise": list(rise) if rise else None,
            "is_at_a_turn": self._turning > 0,
            "losses": losses,
            "counts": [],
            "limits": [],
        }

    def _inquire(
        self, passes: list[Pass], account: Account, obstacle: str | None, is_alarmed: bool, is_together: bool
    ) -> Incident | None:
        inquiry, meeting = self._inquiry, self._meeting
        if not obstacle and inquiry.lacks_memory():
            obstacle = "too little of the GPU's memory is free to compute the step again"
        agreed = meeting.any_of(bool(obstacle)) if is_together else None
        if not obstacle and inquiry.needs_peers and (agreed is None or agreed[0]):
            obstacle = "another rank cannot compute the step again, or did not answer"
        # The ranks keep meeting in step only if all of them replay.
        is_together = agreed is not None and not agreed[0]
        if obstacle:
            account["limits"].append(obstacle)
            has_news = is_alarmed
        else:
            has_news = inquiry.look_into(passes, account, is_alarmed, is_together)
        if self._is_late:  # the script may also have gone back to other weights
            account["fault"] = None
            account["message"] += ", in a step that the script skipped" * bool(account["message"])
        self._diary.note_obstacle(obstacle or inquiry.failure)
        if not has_news:
            self._fault = None
            return None
        is_forced = self._step == self._plan.explained_step

        def decide(given: Sequence[Account]) -> Any:
            found = accounts.incident_of(self._step, given, is_forced)
            return found and [dataclasses.asdict(found), given[0]["rank"] if found.rank is None else found.rank]

        are_all_here = is_together or (is_alarmed and agreed is not None)
        decision = meeting.decided(account, decide) if are_all_here else decide([account])
        return self._report(Incident(**decision[0]), decision[1], passes) if decision else None

    def _report(self, incident: Incident, writer: int, passes: list[Pass]) -> Incident:
        self._ongoing.update(filter(None, [incident.symptom if incident.code == UNREPEATABLE else incident.code]))
        fault = incident.rank, incident.operator
        if incident.code != UNREPEATABLE or incident.symptom or fault != self._fault:
            is_writer = writer == self.recording.rank
            self._diary.tell(incident, is_writer, batch_of(passes, self._taping.names) if is_writer else None)
            if self._diary.stops_for(incident):
                self._meeting.any_of()  # torchrun would end the writer as soon as another rank is gone
                self._diary.stop()
        if incident.code == UNREPEATABLE and not incident.symptom:
            self._fault = fault
        return incident
