"""Turn runs, checkpoints and other tools' files into records.

A reader is a function from a path to a `Record`, or to None if the content is not of its format. These names are
all that it needs, and importing them does not load torch.
"""

from accuracy_kit.checkpoints import tensor_record
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import Curve, scalar_record
from accuracy_kit.records.schema import Record
from accuracy_kit.text import lines, start_of

__all__ = ["Curve", "Record", "RecordError", "lines", "scalar_record", "start_of", "tensor_record"]
