"""Name the embedding tables, which are the weights that models tie."""

from accuracy_kit.capture import modules
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording


class Tables(Listener):
    def __init__(self, recording: Recording) -> None:
        parts = modules.modules_of(recording.adapter.models)
        tables = (prefix for prefix, part in parts if "Embedding" in type(part).__name__ and hasattr(part, "weight"))
        recording.add_evidence("tables", [f"{prefix}weight" for prefix in tables])
