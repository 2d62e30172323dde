"""Tell from a log's label what it holds: the step, a result under its common name, or nothing to compare."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache

from accuracy_kit.records.timings import is_timing

Metric = tuple[str, str]
"""A kind and a name."""

LOSS, GRAD_NORM, RATE = ("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "group.0")
SKIPPED = ("optimizer", "skipped-iterations")
SUMMARY = "summary of "
"""It starts the label of what a format keeps beside its scalars, such as a histogram."""
UNNAMED = "value"
"""The name of the one metric in an export that does not say which it is."""
SWIFT_STEP = "global_step/max_steps"

# The optimizer's count comes first, since a dashboard's own step counts the calls that logged something.
_STEPS = (
    *(SWIFT_STEP, "train/global_step", "trainer/global_step", "global_step", "current_steps", "train/step"),
    *("train_step", "step", "steps", "iteration", "iter", "_step"),
)
_SYNONYMS = {
    LOSS: r"(lm_)?loss|loss/train(ing)?|loss_metrics/global_avg_loss",
    GRAD_NORM: r"grad(ient)?_norm|gnorm",
    RATE: r"lr|learning_rate|lr[_/](adam|sgd|rms|ada|lion|lamb|muon|nadam|radam)[a-z0-9]*",
    ("param_norm", "param_norm"): r"params?_norm",
    ("grad", "num-zeros"): r"num_zeros",
    ("optimizer", "loss-scale"): r"loss_scale",
}
_OF_TRAINING = re.compile(r"^(train(ing)?[/_]|metrics/)|_step$")
_PROGRESS = re.compile(r"time/(total_timesteps|episodes|iterations)")  # stable-baselines files them under its times
_COUNTER = re.compile(
    r"(train/)?(epochs?|total_flos?|(total|max)_steps|percentage|(\w+_)?tokens_seen|consumed_(train_)?(samples|tokens))"
    r"|hp_metric|global_batch_size|number_of_\w+_iterations|summary_of_.*|.*_vs_samples"
    f"|{_PROGRESS.pattern}"
)
_WHERE_OR_WHEN = re.compile(r"run(_?(id|uuid|name))?|host(name)?|pid|relative|created_at|unnamed:_\d+|")
_OCCASIONAL = re.compile(r"(?<![a-z])(eval|val|valid|validation|test|epoch)(?![a-z])")


@lru_cache(maxsize=4096)
def plain(label: str) -> str:
    """Letter case and the choice of spaces, hyphens or underscores make no other metric."""
    return re.sub(r"[\s-]+", "_", label.strip().lower())


def step_label(labels: Iterable[str]) -> str | None:
    return _step_label(tuple(labels))


@lru_cache(maxsize=256)
def _step_label(labels: tuple[str, ...]) -> str | None:
    found = {plain(label): label for label in labels}
    return next((found[name] for name in _STEPS if name in found), None)


def is_epoch(label: str) -> bool:
    return plain(label) in ("epoch", "epochs", "train/epoch")


def is_incidental(label: str) -> bool:
    """Tell whether it says only where, when or how fast something was made."""
    return (is_timing(label) and not _PROGRESS.fullmatch(label)) or bool(_WHERE_OR_WHEN.fullmatch(plain(label)))


def is_counter(label: str) -> bool:
    """Tell whether it is one of the things that a format keeps in a way of its own, such as the epoch."""
    return plain(label) in _STEPS or bool(_COUNTER.fullmatch(plain(label)))


@lru_cache(maxsize=4096)
def is_result(label: str) -> bool:
    return not is_incidental(label) and not is_counter(label)


@lru_cache(maxsize=4096)
def is_occasional(name: str) -> bool:
    """Tell whether it belongs to an evaluation or an epoch, and so is not due whenever the loss is."""
    return bool(_OCCASIONAL.search(name))


@lru_cache(maxsize=4096)
def common_metric(label: str) -> Metric | None:
    """Return the row of a run that this label stands for, if any."""
    name = _OF_TRAINING.sub("", plain(label))
    return next((metric for metric, synonyms in _SYNONYMS.items() if re.fullmatch(synonyms, name)), None)


def kind_of(name: str) -> str:
    """Return the kind of a log's metric from its name, which --rename may have changed."""
    return next((kind for kind, common in _SYNONYMS if common == name), "loss" if "loss" in name else "buffer")


def own_name(label: str) -> str:
    """Return what reports call a label that stands for no row of a run."""
    return re.sub(r"^(eval|test)/", r"\1_", plain(label).removeprefix("train/"))


def metrics_of(labels: Collection[str]) -> dict[str, Metric]:
    """Give each label its row. Of several that could be one row, only the plainest takes it, or else none does."""
    names = {}
    for label in labels:
        common = common_metric(label)
        rivals = [other for other in labels if common_metric(other) == common] if common else []
        plainest = [other for other in rivals if common and own_name(other) == common[1]]
        names[label] = common[1] if common and [label] in (rivals, plainest) else own_name(label)
    taken = Counter(names.values())
    unique = {label: name if taken[name] == 1 else label for label, name in names.items()}
    return {label: (kind_of(name), name) for label, name in unique.items()}
