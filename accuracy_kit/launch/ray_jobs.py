"""Hand a launch's variables to the workers of a Ray cluster that the command did not start, through `runtime_env`."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accuracy_kit import patching
from accuracy_kit.launch import protocol

_STARTUP = str(Path(__file__).with_name("startup"))
_OURS = (protocol.OUT_VARIABLE, protocol.PACKAGES_VARIABLE, protocol.TAP_VARIABLE, protocol.CLUSTER_VARIABLE)


def follow_drivers() -> None:
    patching.wrap_on_import("ray._private.worker:connect", _connect)
    patching.wrap_on_import("ray.client_builder:ClientBuilder.connect", _connect_client)
    patching.wrap_on_import("ray.runtime_env.runtime_env:RuntimeEnv.serialize", _serialize)
    patching.wrap_on_import("ray.actor:ActorClass._remote", _start_actor)
    patching.wrap_on_import("ray.exceptions:ActorDiedError.__init__", _hear_of_death)


def _connect(original: Callable[..., None], node: Any, *args: Any, **kwargs: Any) -> None:
    """By now Ray has merged the script's `runtime_env` with its job's. Every task and actor inherits the result."""
    if (job := kwargs.get("job_config")) and not node.head and not _was_started_by_command(node):
        _refuse_in_rerun()
        os.environ[protocol.CLUSTER_VARIABLE] = "1"
        with contextlib.suppress(OSError):  # the run may be over, and this a process that it left behind
            protocol.spread_path(Path(os.environ[protocol.OUT_VARIABLE])).touch()
        profile = json.loads(os.environ[protocol.PROFILE_VARIABLE])
        profile |= {"command": None, "resume": None}  # they may hold secrets, and a cluster shows its jobs' variables
        ours = {name: os.environ[name] for name in _OURS if name in os.environ}
        ours[protocol.PROFILE_VARIABLE] = json.dumps(profile).replace("$", r"\u0024")  # Ray expands variables
        usual = {"PYTHONPATH": "$PYTHONPATH", **protocol.determinism_variables(profile["deterministic"])}
        job.set_runtime_env(_with_variables(job.runtime_env, usual, ours))
    original(node, *args, **kwargs)


def _was_started_by_command(node: Any) -> bool:
    """As by a `ray start` before the driver. Such workers inherit the variables, and a rerun's guard."""
    import psutil

    raylets = (process for process in psutil.process_iter(["name"]) if process.info["name"] == "raylet")
    return any(
        (facts["environ"] or {}).get(protocol.OUT_VARIABLE) == os.environ[protocol.OUT_VARIABLE]
        and f"--raylet_socket_name={node.raylet_socket_name}" in facts["cmdline"]
        for facts in (raylet.as_dict(["environ", "cmdline"]) for raylet in raylets)
    )


def _connect_client(original: Callable[..., Any], builder: Any) -> Any:
    _refuse_in_rerun()
    return original(builder)


def _refuse_in_rerun() -> None:
    if protocol.is_in_rerun():
        message = (
            "the command connects to a running Ray cluster, where a rerun cannot keep the workers from your files. "
            "Let it start a Ray of its own, as with RAY_ADDRESS=local, or make two runs and `compare` them."
        )
        protocol.refusal_path(Path(os.environ[protocol.OUT_VARIABLE])).write_text(message)
        sys.exit(message)


def _serialize(original: Callable[[Any], str], environment: Any) -> str:
    """The PYTHONPATH of a job, an actor or a task replaces the one that it would inherit, which starts the recorder."""
    if path := environment.get("env_vars", {}).get("PYTHONPATH"):
        path = path if path.startswith(_STARTUP) else os.pathsep.join([_STARTUP, path])
        environment = type(environment)(**_with_variables(environment, {}, {"PYTHONPATH": path}))
    return original(environment)


def _start_actor(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A detached actor outlives the run, and may serve other jobs."""
    if options.get("lifetime") == "detached" and protocol.CLUSTER_VARIABLE in os.environ:
        unset = {protocol.OUT_VARIABLE: "", protocol.PACKAGES_VARIABLE: "{}", protocol.PROFILE_VARIABLE: "{}"}
        environment = _with_variables(options.get("runtime_env") or {}, {}, unset)
        options["runtime_env"] = sys.modules["ray.runtime_env"].RuntimeEnv(**environment)
    return original(*args, **options)


def _hear_of_death(original: Callable[..., None], error: Any, cause: Any = None) -> None:
    """The actor may be on another host, or may have died between two calls, with a part that looks whole."""
    with contextlib.suppress(OSError, AttributeError):
        protocol.mark_path(Path(os.environ[protocol.OUT_VARIABLE]), "dead", cause.pid).touch()
    original(error, cause)


def _with_variables(environment: Any, usual: dict[str, str], ours: dict[str, str]) -> dict[str, Any]:
    return {**environment, "env_vars": {**usual, **(environment.get("env_vars") or {}), **ours}}
