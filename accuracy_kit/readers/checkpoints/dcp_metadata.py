"""DCP's metadata is a pickle, which could name any function. Here its classes become inert stand-ins."""

import pickle
from pathlib import Path
from typing import Any

import torch

from accuracy_kit.errors import RecordError

_OWN_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # A tensor's properties are pickled as a tuple that starts with the dtype.
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        is_path = module in ("pathlib", "pathlib._local") and name.endswith("Path")
        if module in _OWN_MODULES or is_path or (module, name) == ("torch.serialization", "_get_layout"):
            return type("StandIn", (_StandIn,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of DCP's format")


def read(folder: Path) -> Any:
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _Unpickler(file).load()
        files = {place.relative_path for place in metadata.storage_data.values()}
        outside = [name for name in files if Path(name).name != name]
    except FileNotFoundError:
        raise RecordError(f"{folder} is not a checkpoint: it has no .metadata. Give a finished run's folder.") from None
    except Exception as error:
        raise RecordError(f"{folder / '.metadata'} cannot be read: {error}. Save the checkpoint again.") from None
    if outside:
        raise RecordError(f"the checkpoint {folder} points outside itself, to {outside[0]}. Save it again.")
    return metadata
