"""Tell by its name whether a checkpoint's entry is a setting, a credential, or differs between equal runs.

The lists are closed. A key that is not on them counts, however much it looks like a path, as `data_dir` does.
"""

import re
from typing import Any

from accuracy_kit.records import redaction
from accuracy_kit.records.timings import is_timing

CONTENTS, FREE_TEXT, EMPTY = "contents", "log", "(empty)"
"""The entries that stand for a whole file: one that is compared by a digest, a log, and one with nothing in it."""
ANNOTATIONS = "__metadata__."
"""It starts the names of the free text in a safetensors header."""
UNPACKED = ".pickled."
"""It follows the name of a tensor of bytes in the names of what was pickled into it."""

_FILE = r"(?:[^:]*:)?"
_ARGUMENT = r"(?:.*/)?training_args\.bin:"
_STATE = r"(?:.*/)?trainer_state\.json:"
_CONFIG = r"[^:]*config\.json:"
_DEEPSPEED = r"(?:[^:]*:)*ds_config\."
_MEGATRON = rf"{_FILE}(?:mp_rank_[\d_]+\.)?args\."
_SAVED = rf"{_FILE}(?:(?:datamodule_)?hyper_parameters|hparams|cfg|config|opts?|train(?:ing)?_args|__metadata__)\."
_SETTING = rf"(?:{_SAVED}|{_MEGATRON}|{_ARGUMENT}|{_CONFIG}|{_DEEPSPEED}|[^:]*(?:args|config)\.(?:pt|pkl|bin):)"
# Lightning names a callback by its class and its settings.
_SAVER = rf"{_FILE}callbacks\.(?:\w*ModelCheckpoint|.*?\{{'monitor': .*?'train_time_interval': .*?\}})\."

# Under another key, as in teacher.run_name, they may say what a run reads.
_OUTPUT_GROUPS = (
    "args|cfg|config|init_args|_parent|paths|trainer|training|training_args|logger|logging|wandb|tensorboard|csv"
    "|csv_monitor|callbacks|model_checkpoint|checkpoint"
)
_OUTPUT = (
    rf"(?:(?:{_OUTPUT_GROUPS})\.)*"
    r"(?:(?:output|out|logging|log|save|work|run|default_root|tensorboard|wandb_save|cache)_?dir|dirpath|save"
    r"|(?:output|save)_path|(?:run|experiment|job|wandb_exp)_name|resume_from_checkpoint|(?:best|last)_model_checkpoint"
    r"|timestamp|(?:\w+_)?(?:created|started|finished)_at|hostname|master_addr)"
)
_CREDENTIAL_KEYS = (
    "(?:hub|push_to_hub|hf|auth|use_auth|access|api)_token|(?:[a-z]+_)?(?:api_key|password)|(?:client_)?secret"
    "|(?:aws_)?secret_(?:access_)?key"
)
_LIBRARIES = "transformers|peft|_diffusers|diffusers|tokenizers|torch|pytorch|timm|swift|trl|unsloth|accelerate"

BEST_SCORE = re.compile(rf"({_SAVER}best_k_models)\.", re.DOTALL)
"""It starts the name of a score that Lightning keeps under the path of the checkpoint which had it."""
_CREDENTIAL = re.compile(rf"(?:.*[.:])?(?:{_CREDENTIAL_KEYS})")
_INCIDENTAL_TEXT = re.compile(
    rf"{_SAVER}(?:dirpath|(?:best|kth_best|last)_model_path)"
    rf"|{_FILE}pytorch-lightning_version|(?:[^:]*:)*ds_version"
    rf"|{_SETTING}{_OUTPUT}"
    rf"|{_STATE}(?:(?:best|last)_model_checkpoint|trial_name)"
    # Where the model or the tokenizer that is saved here in full was loaded from.
    rf"|{_CONFIG}(?:.*\.)?(?:_name_or_path|_commit_hash|(?:{_LIBRARIES})_version)"
    r"|[^:]*tokenizer_config\.json:(?:name_or_path|(?:tokenizer|vocab|merges|special_tokens_map)_file)"
    rf"|{_MEGATRON}(?:load|data_cache_path|config_logger_dir|memory_snapshot_path|non_persistent_\w+_dir"
    r"|(?:one_logger|app_tag)_run_name)"
)
_INCIDENTAL = re.compile(
    rf"{_FILE}callbacks\.\w*Timer\.time_elapsed\.\w+"
    rf"|{_CONFIG}(?:.*\.)?(?:is_local|local_files_only|_attn_implementation_autoset)"
    rf"|{_ARGUMENT}(?:_n_gpu|_frozen|__cached__setup_devices)"
    # On which ranks the state lay. It is compared as whole tensors.
    rf"|{_MEGATRON}(?:(?:\w+_)?port|local_rank|world_size|\w+_parallel_size|sequence_parallel)"
    rf"|{_DEEPSPEED}(?:zero_optimization\..*|zero_force_ds_cpu_optimizer|steps_per_print|wall_clock_breakdown)"
    # A root's pointer to the save that is read, its diary, and the library's own script.
    r"|\.\./(?:latest|latest_(?:checkpointed_iteration|wandb_artifact_path)\.txt|progress\.txt|zero_to_\w+\.py):.*"
)
_LOGGED = re.compile(rf"{_STATE}log_history\.(.*)")


def is_setting(name: str) -> bool:
    return bool(re.match(_SETTING, name))


def is_whole_file(name: str) -> bool:
    return name.endswith((f":{CONTENTS}", f":{FREE_TEXT}", f":{EMPTY}"))


def is_credential(name: str, is_text: bool) -> bool:
    """Outside the settings, a number under such a key may be a word's place in a vocabulary."""
    return bool(_CREDENTIAL.fullmatch(shortened(name))) and (is_text or is_setting(name))


def is_incidental(name: str, is_text: bool) -> bool:
    """Tell whether it is a place, a run's name, a library's version, or a measured time or amount of memory."""
    if logged := _LOGGED.fullmatch(name):
        return is_timing(logged[1])
    return bool(_INCIDENTAL.fullmatch(name) or (is_text and _INCIDENTAL_TEXT.fullmatch(name)))


def is_incidental_text(name: str) -> bool:
    """The same, and credentials too, for text that goes into a digest with the rest of its file."""
    return is_credential(name, is_text=True) or is_incidental(name, is_text=True)


def shortened(name: str) -> str:
    """Leave out a callback's settings, and the attributes in which OmegaConf keeps its values."""
    return re.sub(r"\{'monitor': .*?\}|\._content(?=\.)|\._val$", "", name)


def without_secrets(name: str, text: str) -> str:
    is_marked = any(redaction.is_secret(key, text) for key in _keys(name))
    return redaction.SECRET if is_marked else redaction.redacted(text)


def may_be_stored(name: str, value: Any) -> bool:
    """A baseline is committed, so it keeps only the text that is plainly no secret, as it does of a command."""
    is_plain = isinstance(value, str) and redaction.is_plain(_keys(name)[-1], value)
    return is_plain and without_secrets(name, value) == value


def _keys(name: str) -> list[str]:
    return [key for key in re.split(r"[.:]", name) if not key.isdecimal()] or [""]
