"""Compute a step again, as often as it takes, and give this rank's account of it."""

import io
from collections.abc import Sequence
from typing import Any

import torch

from accuracy_kit.capture.recording import Recording
from accuracy_kit.errors import UnableError
from accuracy_kit.watch import layers
from accuracy_kit.watch.accounts import Account, Origin
from accuracy_kit.watch.meeting import Meeting
from accuracy_kit.watch.repeats import Comparison, Repeats
from accuracy_kit.watch.replay.passes import Replay, name_of
from accuracy_kit.watch.replay.tape import Kept, Pass, Slot, fields_of, found_in
from accuracy_kit.watch.taping import Taping
from accuracy_kit_kernels.dispatch import unintercepted

_FURTHER_REPLAYS = 2
_WORTH_A_BACKWARD, _WHOLE_EVERY = 0.25, 10
_LEADING = 4
_MOST_SAVED = 1 << 28
_OF_TWO_RANKS = ("send", "recv", "p2p")
_ANOTHER_FAILED = "another rank could not compute the step again"


class Inquiry:
    def __init__(self, recording: Recording, taping: Taping, meeting: Meeting) -> None:
        self._recording, self._taping, self._meeting = recording, taping, meeting
        self.repeats = Repeats(recording.device)
        self.needs_peers = recording.ranks > 1
        """Until a replay has run without a collective."""
        self.failure: str | None = None
        self.rechecks = 0
        self._has_talked = recording.adapter.gathers_weights()
        self._is_together = False
        self._usual: dict[str, float] = {}

    def obstacle(self, passes: Sequence[Pass], has_overflowed: bool) -> str | None:
        """Why this rank cannot compute the step again."""
        if why := self._recording.adapter.why_no_rehearsal() or self.failure:
            return why
        if self._taping.has_graphs:
            return "a step that runs in CUDA graphs cannot be computed again"
        if has_overflowed:
            return "the step's inputs were too large to keep, so it cannot be computed again"
        if torch._C._current_graph_task_id() != -1:
            return "the optimizer steps within the backward pass, so the step cannot be computed again"
        if not passes or not all(any(call.is_module for call in taped.calls) for taped in passes):
            return "no call of a module was seen, as within a compiled function, so the step cannot be computed again"
        return None

    def lacks_memory(self) -> bool:
        """To run out of it midway would end the replays of all ranks for good."""
        device = self._recording.device
        if device.type != "cuda" or not self.needs_peers:
            return False
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle < self._taping.memory_needed

    @property
    def wants_backward(self) -> bool:
        """Where little of it repeats, most rechecks save its cost. A framework that gathers weights needs it."""
        is_futile = self.repeats.backward_share < _WORTH_A_BACKWARD and self.rechecks % _WHOLE_EVERY
        return not is_futile or self.needs_peers or self._has_talked

    def _replayed(
        self, passes: Sequence[Pass], is_traced: bool = False, has_backward: bool = True, is_second: bool = False
    ) -> list[Replay]:
        taping = self._taping
        replays = [Replay(taped, self._recording, taping.names, taping.witness, is_traced) for taped in passes]
        for replay in replays:
            if replay.run(self._before_collective, has_backward, is_second).failure:
                self._meeting.drop_out()
        return replays

    def _before_collective(self, name: str, group: Any) -> None:
        self._has_talked = True
        is_of_all = group is not None and group.size() > 1 and not any(part in name for part in _OF_TWO_RANKS)
        if is_of_all and not (self._is_together and self._meeting.may_begin(name, group)):
            raise UnableError(_ANOTHER_FAILED)

    def look_into(self, passes: Sequence[Pass], account: Account, is_alarmed: bool, is_together: bool) -> bool:
        """Add to the account. Return whether any rank has something to tell."""
        self._taping.name_modules()
        self._is_together = is_together
        first = self._replayed(passes, has_backward=is_alarmed or self._taping.has_backward)
        self.failure = next(filter(None, (replay.failure for replay in first)), None)
        comparisons = [] if self.failure else self._compared(passes, first)
        if not is_alarmed and self.repeats.is_suspicious(comparisons):
            comparisons = self._agreeing_from_another_state(passes, first) or comparisons
        flags = [self.repeats.is_suspicious(comparisons), bool(self.failure), self._has_talked]
        agreed = self._meeting.any_of(*flags) if is_together else None
        is_suspicious, has_failed, has_talked = agreed or flags
        self.needs_peers = self._recording.ranks > 1 and (has_talked or has_failed or (self.needs_peers and not agreed))
        if self.failure or (self.needs_peers and (has_failed or not agreed)):
            account["limits"].append(self.failure or _ANOTHER_FAILED)
            return is_alarmed or is_suspicious
        account["counts"] = [taped.samples for taped in passes]
        if is_alarmed or is_suspicious:
            self._look_closely(passes, comparisons, account, is_alarmed)
        if not is_alarmed and not account.get("fault"):
            self._learn(comparisons)
        return is_alarmed or is_suspicious

    def _compared(self, passes: Sequence[Pass], replays: Sequence[Replay]) -> list[Comparison]:
        return [Comparison(*pair, self.repeats.idle) for pair in zip(passes, replays, strict=True)]

    def _agreeing_from_another_state(self, passes: Sequence[Pass], first: Sequence[Replay]) -> list[Comparison] | None:
        """All replays start from the state that the step left, and so agree on what is meant for the next step."""
        if self.needs_peers or not any(replay.is_stateful for replay in first):
            return None
        second = self._replayed(passes, has_backward=self._taping.has_backward, is_second=True)
        comparisons = self._compared(passes, second)
        return None if any(item.replay.failure or item.differing for item in comparisons) else comparisons

    def _learn(self, comparisons: Sequence[Comparison]) -> None:
        replays = [item.replay for item in comparisons]
        self.rechecks += 1
        self.repeats.learn(comparisons)
        greatest: dict[str, float] = {}
        for replay in replays:
            greatest |= {label: max(size, greatest.get(label, 0)) for label, size in replay.sizes.items()}
        self._usual = greatest if self._taping.has_backward else self._usual | greatest
        if replays[0].last_weight is not None:
            self._taping.follow(replays[0].last_weight)

    def _look_closely(
        self, passes: Sequence[Pass], comparisons: Sequence[Comparison], account: Account, is_alarmed: bool
    ) -> None:
        further = [self._replayed(passes) for _ in range(_FURTHER_REPLAYS)]
        traced = self._replayed(passes, is_traced=True)
        if failure := next(filter(None, (replay.failure for own in (*further, traced) for replay in own)), None):
            account["limits"].append(failure)
            return
        faults = (
            self.repeats.fault_in(number, len(passes), first, others, own, is_alarmed)
            for number, (first, own, *others) in enumerate(zip(comparisons, traced, *further, strict=True))
        )
        account["fault"] = fault = next(filter(None, faults), None)
        if fault and fault["how"] == "path":
            account["fault"], account["origin"] = None, fault
            account["limits"].append("the model keeps state, and takes another path when the step is computed again")
            return
        if account["fault"] and any(item.replay.is_stateful for item in comparisons):
            account["limits"].append("the model keeps state from call to call, which could also change a result")
        if not all(taped.roots for taped in passes):
            account["limits"].append("the way from the model to the loss was not seen, as when it is compiled")
        if is_alarmed and not account["fault"] and any(item.is_far for item in comparisons):
            account["limits"].append("the loss is another when it is computed again, and was not known to repeat")
        if is_alarmed:
            account["origin"] = _origin_in(traced, account["counts"])
            self._add_shares(traced, account)

    def _add_shares(self, traced: Sequence[Replay], account: Account) -> None:
        shares = [replay.shares for replay in traced if replay.shares]
        account["pulls"] = _joined([item.pulls for item in shares])
        account["sample_losses"] = _joined([item.losses for item in shares])
        account["module"], account["layers"] = layers.first_moved(traced, self._usual), {}
        for values in filter(None, (account["pulls"], account["sample_losses"])):
            for sample in sorted(range(len(values)), key=values.__getitem__)[-_LEADING:]:
                if name := layers.first_apart(traced, sample):
                    account["layers"][str(sample)] = name


def _joined(parts: Sequence[list[float] | None]) -> list[float] | None:
    return [value for part in parts for value in part or ()] if all(parts) else None


def _origin_in(traced: Sequence[Replay], counts: Sequence[int]) -> Origin | None:
    for number, replay in enumerate(traced):
        if taint := min(replay.taints, key=lambda taint: (taint.how == "mask", taint.time), default=None):
            whole = None if taint.how == "weight" else list(range(counts[number]))
            return {
                "how": taint.how,
                "micro_batch": number,
                "time": taint.time,
                "module": taint.site.module,
                "operator": taint.site.operator,
                "line": taint.site.line,
                "forward_line": taint.site.forward_line,
                "in_backward": taint.site.is_backward,
                "samples": taint.samples or whole,
            }
    return None


@unintercepted
def batch_of(passes: Sequence[Pass], names: dict[int, str]) -> bytes | None:
    """For `torch.load`: what each micro-batch's calls were given, and the generators' states as they began."""
    room = _MOST_SAVED

    def plain(item: Any) -> Any:
        nonlocal room
        if isinstance(item, Kept):
            room -= item.size
            return item.as_saved() if item.size and room >= 0 else None
        if isinstance(item, list | tuple) and not isinstance(item, Slot):
            return list(map(plain, item))
        if fields := dict(fields_of(item)):
            return {str(key): plain(part) for key, part in fields.items()}
        return item if type(item) in (bool, int, float, str) else {} if type(item) is dict else None

    micro_batches = [
        [
            {
                "function": name_of(call.function, names) if call.is_module else getattr(call.function, "__name__", ""),
                "line": call.line,
                "args": plain(call.arguments[0]),
                "kwargs": plain(call.arguments[1]),
                **({"generators": call.generators.as_saved()} if call.generators else {}),
            }
            for call in taped.calls
            if call.is_module or any(kept.size for kept in found_in(call.arguments, Kept))
        ]
        for taped in passes
    ]
    torch.save({"micro_batches": micro_batches}, file := io.BytesIO())
    return file.getvalue() if any(micro_batches) else None
