import pickle
import shutil

import pytest

from accuracy_kit.capture.dcp import Checkpoint
from accuracy_kit.errors import RecordError


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_metadata_cannot_run_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "touched")))
    with pytest.raises(RecordError, match="no part of DCP's format"):
        Checkpoint(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_a_checkpoint_with_cut_files_is_refused(smoke, tmp_path):
    folder = shutil.copytree(smoke.path.parent / "checkpoint", tmp_path / "copy")
    for path in folder.glob("*.distcp"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(RecordError, match="is damaged"):
        Checkpoint(folder).read("model.head.weight")
