"""Other tools' logs, as curves. These names are all that other features use."""

from accuracy_kit.logs.alignment import align as align
from accuracy_kit.logs.formats import (
    alignment_log,
    dashboards,
    dictionary_logs,
    golden_values,
    megatron_log,
    pairs,
    printed_logs,
    tables,
)
from accuracy_kit.logs.model import Curve as Curve
from accuracy_kit.logs.model import Options as Options
from accuracy_kit.logs.model import StepLoss as StepLoss
from accuracy_kit.logs.options import as_told as as_told
from accuracy_kit.logs.options import pattern_of as pattern_of
from accuracy_kit.logs.source import Curves as Curves
from accuracy_kit.logs.source import Log as Log
from accuracy_kit.logs.source import TokenLog as TokenLog
from accuracy_kit.logs.source import scalar_record as scalar_record

# The first to know a file reads it, so formats with a signature come before those of free text.
READERS = {
    "TensorBoard events": dashboards.read_event_file,
    "an alignment log": alignment_log.read,
    "a Megatron log": megatron_log.read,
    "a torchtitan log": printed_logs.read_torchtitan,
    "a nanoGPT log": printed_logs.read_nanogpt,
    "TensorBoard's JSON export": dashboards.read_json_export,
    "an MLflow metric": dashboards.read_mlflow_file,
    "a JSON array of metrics": dictionary_logs.read_array,
    "a trainer_state.json": dictionary_logs.read_state,
    "Trainer's printed log or JSON lines": dictionary_logs.read_lines,
    "CSV or TSV with a header": tables.read,
    "lines of a step and name:value pairs": pairs.read,
}
LAST_READERS = {"golden values": golden_values.read, "lines of a step and a loss": golden_values.read_losses}
"""They refuse any other JSON object, and any other line of numbers."""

EXAMPLE_PATTERN = printed_logs.EXAMPLE_PATTERN
compiled_pattern, read_by_pattern = printed_logs.compiled, printed_logs.read_by_pattern
alignment_lines = alignment_log.lines_of
event_entries, read_folder = dashboards.event_entries, dashboards.read_folder
