"""Keep a rerun out of experiment trackers. Their local files are in the layer, like any others."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from .targets import patching, wrap

_HUB_WRITES = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch", "create_tag")


def _variables(private: str) -> dict[str, str | None]:
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"file://{private}/mlflow",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        **dict.fromkeys(("MLFLOW_REGISTRY_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")),
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": f"{private}/comet",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        **dict.fromkeys(f"TRACKIO_{name}" for name in ("SPACE_ID", "SERVER_URL", "DATASET_ID", "BUCKET_ID")),
        "TRACKIO_WEBHOOK_URL": None,
        "DVC_STUDIO_OFFLINE": "true",
    }


def _arguments(private: str) -> dict[str, dict[str, Any]]:
    """What a script passes would win over the variables."""
    store = _variables(private)["MLFLOW_TRACKING_URI"]
    return {
        "wandb:init": {"mode": "disabled"},
        "mlflow:set_tracking_uri": {"uri": store},
        "mlflow:set_registry_uri": {"uri": store},
        "mlflow.tracking.client:MlflowClient.__init__": {"tracking_uri": store, "registry_uri": store},
        "comet_ml:start": {"online": False},
        "comet_ml:Experiment.__init__": {"disabled": True},
        "neptune:Run.__init__": {"mode": "debug"},
        "swanlab:init": {"mode": "disabled"},
        "trackio:init": dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")),
        "aim:Run.__init__": {"repo": f"{private}/aim", "run_hash": None},
    }


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _overruled(forced: dict[str, Any], variables: dict[str, str | None], original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        import inspect

        _set(variables)  # the script may have set its own by now
        signature = inspect.signature(original)
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        given.arguments.update({name: value for name, value in forced.items() if name in signature.parameters})
        return original(*given.args, **given.kwargs)

    return call


def _without_pushes(hub: ModuleType) -> None:
    """The Hub's only switch would stop downloads too, and make a push raise."""

    def create_repo(api: Any, repo_id: str, **_: Any) -> Any:
        return hub.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else f'rerun/{repo_id}'}", api.endpoint)

    def skip(api: Any, *_: Any, run_as_future: bool = False, **kwargs: Any) -> Any:
        commit = hub.CommitInfo(f"{hub.constants.ENDPOINT}/rerun/skipped/commit/{'0' * 40}", "", "", "0" * 40)
        return api.run_as_future(lambda: commit) if run_as_future else commit

    for name, function in {"create_repo": create_repo, **dict.fromkeys(_HUB_WRITES, skip)}.items():
        setattr(hub.HfApi, name, function)
        setattr(hub, name, getattr(hub.api, name))


def install(private: str) -> None:
    variables = _variables(private)
    _set(variables)
    for target, forced in _arguments(private).items():
        wrap(target, functools.partial(_overruled, forced, variables))
    patching.once_imported("huggingface_hub.hf_api", _without_pushes)
