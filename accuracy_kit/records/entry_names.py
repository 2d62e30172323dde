"""Tell by its name whether a checkpoint's entry is a setting, a credential, or differs between equal runs.

The lists are closed. A key that is not on them counts, however much it looks like a path, as `data_dir` does.
"""

import re
from typing import Any

from accuracy_kit.records import command_words, redaction

_FILE = r"(?:[^:]*:)?"
_HYPERPARAMETER = rf"{_FILE}(?:datamodule_)?hyper_parameters\."
_ARGUMENT = r"(?:.*/)?training_args\.bin:"
_STATE = r"(?:.*/)?trainer_state\.json:"
_SETTING = rf"(?:{_HYPERPARAMETER}|{_ARGUMENT}|[^:]*config\.json:)"
# Lightning names a callback by its class and its settings.
_SAVER = rf"{_FILE}callbacks\.(?:\w*ModelCheckpoint|.*?\{{'monitor': .*?'train_time_interval': .*?\}})\."

OUTPUT_KEYS = "output_dir|out_dir|logging_dir|log_dir|save_dir|default_root_dir|dirpath|run_name|experiment_name"
"""The settings that say where a run writes, and what it is called there."""
# Under another key, as in teacher.run_name, they may say what a run reads.
_OUTPUT_GROUPS = (
    "args|cfg|config|init_args|_parent|paths|trainer|training|training_args|logger|logging|wandb|tensorboard|csv"
    "|callbacks|model_checkpoint"
)
_CREDENTIAL_KEYS = "(?:hub|push_to_hub|hf|auth|use_auth|access|api)_token|(?:wandb_|comet_)?api_key|password"

BEST_SCORE = re.compile(rf"({_SAVER}best_k_models)\.", re.DOTALL)
"""It starts the name of a score that Lightning keeps under the path of the checkpoint which had it."""
_CREDENTIAL = re.compile(rf"{_SETTING}(?:.*\.)?(?:{_CREDENTIAL_KEYS})")
_INCIDENTAL_TEXT = re.compile(
    rf"{_SAVER}(?:dirpath|(?:best|kth_best|last)_model_path)"
    rf"|{_FILE}pytorch-lightning_version"
    rf"|{_HYPERPARAMETER}(?:(?:{_OUTPUT_GROUPS})\.)*(?:{OUTPUT_KEYS})"
    rf"|{_ARGUMENT}(?:{OUTPUT_KEYS}|resume_from_checkpoint)"
    rf"|{_STATE}(?:(?:best|last)_model_checkpoint|trial_name)"
)
_MEASUREMENT = re.compile(
    rf"{_FILE}callbacks\.\w*Timer\.time_elapsed\.\w+"
    rf"|{_STATE}log_history\.(?:\w+_(?:runtime|(?:samples|steps|tokens)_per_second|model_preparation_time)"
    r"|\w+_mem_[cg]pu(?:_(?:alloc|peaked)_delta)?|(?:step|elapsed|remaining)_time|train_speed\(.*\)|memory\(GiB\))"
)


def is_setting(name: str) -> bool:
    return bool(re.match(_SETTING, name))


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(shortened(name)))


def is_incidental(name: str, is_text: bool) -> bool:
    """Tell whether it is a path, a run's name, a library's version, or a measured time or amount of memory."""
    return bool(_MEASUREMENT.fullmatch(name) or (is_text and _INCIDENTAL_TEXT.fullmatch(name)))


def shortened(name: str) -> str:
    """Leave out a callback's settings, and the attributes in which OmegaConf keeps its values."""
    return re.sub(r"\{'monitor': .*?\}|\._content(?=\.)|\._val$", "", name)


def without_secrets(name: str, text: str) -> str:
    is_marked = any(command_words.is_secret(key, text) for key in _keys(name))
    return redaction.SECRET if is_marked else redaction.redacted(text)


def may_be_stored(name: str, value: Any) -> bool:
    """A baseline is committed, so it keeps only the text that is plainly no secret, as it does of a command."""
    is_plain = isinstance(value, str) and command_words.is_plain(_keys(name)[-1], value)
    return is_plain and without_secrets(name, value) == value


def _keys(name: str) -> list[str]:
    return [key for key in re.split(r"[.:]", name) if not key.isdecimal()] or [""]
