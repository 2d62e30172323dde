"""What an optimizer says that it is, by its name, its settings and its state. It loads without torch.

Only this tells a wrong AdamW from another algorithm, since both depart from the formula.
"""

import re
from typing import Literal

Claim = Literal["torch", "plain", "qualified", "unnamed", "other"]
"""It runs torch's own step; its name is a formula's, alone or with words of unknown meaning; it has no such name; or
its name is that of a variant."""

SETTINGS = {
    "lr": ("lr", "learning_rate"),
    "beta1": ("beta1", "beta_1", "b1"),
    "beta2": ("beta2", "beta_2", "b2"),
    "eps": ("eps", "epsilon"),
    "decay": ("weight_decay", "wd"),
    "is_decoupled": ("adam_w_mode", "adamw_mode", "is_adamw", "adamw", "decoupled_weight_decay", "weight_decouple"),
    "corrects": ("bias_correction", "correct_bias"),
    "amsgrad": ("amsgrad",),
    "maximize": ("maximize",),
    "momentum": ("momentum",),
    "dampening": ("dampening",),
    "nesterov": ("nesterov",),
    "initial_lr": ("initial_lr",),
    "max_lr": ("max_lr",),
}
"""The keys that each goes by, in a group or as an attribute."""
COUNTERS = ("step", "steps", "t", "step_count", "step_num", "num_steps", "count", "iteration", "_step", "_steps", "_t")

_HARMLESS = re.compile(
    r"params|param_names|param_groups|defaults|state|name|betas|foreach|fused|capturable|differentiable|grad_scale"
    r"|found_inf|min_lr|(max|base)_momentum|(lr|wd)_mult|is_(expert_parallel|decoupled_lr)|default_config"
    r"|set_grad_none|opt_id|ds_opt_adam|fp32_optimizer_states|multi_tensor_\w+|(block|chunk|tile)(_size)?|zero_grad"
    r"|_(optimizer_|zero_grad_|warned_|step_|opt_called|dummy_overflow)\w*",
    re.IGNORECASE,
)
_KNOWN = {*COUNTERS, *(key for keys in SETTINGS.values() for key in keys)}
_FORMULA = re.compile(r"adamw(?!ith)|adam|sgd", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_OF_IMPLEMENTATIONS = re.compile(
    r"(un)?fused|[cg]pu|cuda|triton|kernel|deep|speed|apex|te|hf|tf|py|torch|native|foreach|multi|tensor|flat|chunked"
    r"|fast|simple|plain|basic|naive|manual|hand|written|own|my|custom|reference|legacy|optimizer|bf|fp|v"
)
_OF_VARIANTS = re.compile(
    r"cautious|clip|clamp|sign|lazy|sparse|mask|lookahead|stable|schedule|nois|project|prox|mini$|atan|belief|bound"
    r"|rectif|muon|lamb|lars|sharp|galore|onebit|zeroone",
    re.IGNORECASE,
)
_OF_DEPARTURES = re.compile(r"bias|correct|decoupl|eps|bert|nesterov|stochastic|kahan|compensat", re.IGNORECASE)
_ROLES = {
    "main": re.compile(r"master|main|fp32"),
    "compensation": re.compile(r"comp|kahan|err|resid|carry|remainder"),
    "peak": re.compile(r"max"),
    "second": re.compile(r"sq|var|second|2$|rms|^(v|nu)(_|$)"),
    "first": re.compile(r"avg|mean|first|1$|mom|veloc|buf|^(m|mu)(_|$)"),
}


def formula_in(name: str) -> str | None:
    """`adam`, `adamw` or `sgd`, if a class's name has one of them."""
    found = _FORMULA.search(name)
    return found[0].lower() if found else None


def claim_of(name: str, extends_torch: bool) -> Claim:
    """For a class with a step of its own. One that extends torch's does so in order to change something."""
    if not formula_in(name):
        return "unnamed"
    words = [word.lower() for word in _WORD.findall(_FORMULA.sub(" ", name, count=1))]
    unknown = [word for word in words if not _OF_IMPLEMENTATIONS.fullmatch(word)]
    # A letter or two make another algorithm, as in RAdam, AdamP and SGDW.
    if _OF_VARIANTS.search(name) or any(len(word) <= 2 for word in unknown):
        return "other"
    return "qualified" if unknown or extends_torch else "plain"


def departures_in(name: str) -> list[str]:
    """The words in a name that announce a departure from the formula."""
    return _OF_DEPARTURES.findall(name)


def is_foreign(key: str) -> bool:
    """Whether a setting may change the arithmetic in a way that the formulas do not know."""
    return key not in _KNOWN and not _HARMLESS.fullmatch(key)


def role_of(key: str) -> str | None:
    """What a tensor of the state is by its key."""
    return next((role for role, pattern in _ROLES.items() if pattern.search(key.lower())), None)
