"""Tell whether a logged label is a measurement of time, speed or memory.

Every word of it must be known, so `time_to_collision` and `memory_bank_drift` are results.
"""

import re
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_TIMES = _set("time times timer timers timing timings runtime walltime timestamp wall clock date datetime elapsed eta")
_MEASURES = _TIMES | _set(
    "remaining throughput sec secs second seconds fps tps wps mfu tflop tflops mem memory vram bytes gb gib mb mib "
    "cpu gpu dt"
)
_UNITS = _set("s ms")
# A model may predict these, or be rewarded for them. They are costs only where the label names the work.
_COSTS = _set("duration latency speed")
_WORK = _set(
    "step steps iter iteration it batch epoch data load loading loader dataloader forward backward fwd bwd optim "
    "optimizer update compute comm save checkpoint ckpt"
)
_ITEMS = _set("sample samples token tokens tok toks img imgs image images example examples frame frames")
_OTHERS = _set(
    "train training eval evaluation val valid validation test predict total avg average mean max min peak peaked cur "
    "current last per in model preparation generation gen rollout start cuda device rank sys system proc process perf "
    "metrics stats alloc allocated reserved active used usage util utilization delta count num retries ooms w flop "
    "flops min h hours minutes grads params sync all reduce gather copy main clip inner generator energy "
    "power j percentage usages"
)
_TIMED = _set("reward loss")  # how long it took to compute
_OF_A_TOOL = re.compile(
    r"(train/)?tim(e|ers?|ings?)(_metrics)?(_m?s)?/.*|(system|profiling|timing_per_token_ms)/.*"
    r"|(perf/)?mfu/.*|(actor|critic)/perf/\w*memory\w*"
    r"|(eval|test|train|predict)[_/](.+_)?(runtime|(samples|steps|tokens)_per_second|model_preparation_time)"
    r"|(before_)?(init|train|eval|test)_mem_[cg]pu(_(alloc|peaked)_delta)?"
    r"|(optimizer|(forward|backward)_(send|recv)|(layernorm|embedding)_grads)_\w+_time"
)


def _words(label: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", label).lower())


@lru_cache(maxsize=4096)
def is_timing(label: str) -> bool:
    if _OF_A_TOOL.fullmatch(re.sub(r"[\s-]+", "_", label.strip().lower())):
        return True
    words = _words(label)
    if len(words) == 2 and words[0] in _TIMED and words[1] == "time":
        return True
    known = set(words)
    if not known <= _MEASURES | _UNITS | _COSTS | _WORK | _ITEMS | _OTHERS or "time step" in " ".join(words):
        return False
    is_rate = known & _UNITS and known & (_COSTS | _WORK | _ITEMS)
    return bool(known & _MEASURES or is_rate or (known & _COSTS and known & _WORK))


def is_saved_time(key: str) -> bool:
    """In a training's own state, a duration is its own, and what remains is data."""
    words = [word for word in _words(key) if word not in _set("remaining run job execution taken spent")]
    return is_timing(re.sub("duration|latency|wallclock|took|hours|minutes", "time", "_".join(words)))


def has_a_word_of_timing(label: str) -> bool:
    others = _set("system flops energy power percentage consumed run")
    return bool((_MEASURES | _UNITS | _COSTS | others).intersection(_words(label)))
