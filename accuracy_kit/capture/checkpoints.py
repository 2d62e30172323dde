"""Digest the checkpoint that a command saved: `python -m accuracy_kit.capture.checkpoints PATH` prints its pieces."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch

from accuracy_kit.capture.models import Named, tensors_in
from accuracy_kit.capture.tensors import dtype_name, shards_of
from accuracy_kit.errors import AccuracyKitError, RecordError
from accuracy_kit.records.parts import Piece
from accuracy_kit_kernels.digest import lane_count, summarize


def tensors_of(path: Path) -> Iterator[Named]:
    """Of a safetensors or torch.save file, a DCP folder, or a folder of safetensors files. No code in them is run."""
    if (path / ".metadata").is_file():
        from accuracy_kit.capture.dcp import Checkpoint

        checkpoint = Checkpoint(path)
        yield from ((name, checkpoint.read(name)) for name in checkpoint.tensors)
        return
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        try:
            yield from _read_file(file)
        except Exception as error:
            cause = str(error).strip().split("\n")[0][:200]
            raise RecordError(
                f"{file} cannot be read as safetensors, or by torch.load with weights_only: {cause} "
                "Save tensors and plain containers only."
            ) from None


def _read_file(file: Path) -> Iterator[Named]:
    with file.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
    if is_safetensors:
        with safetensors.safe_open(file, "pt") as opened:
            yield from ((name, opened.get_tensor(name)) for name in list(opened.keys()))
    else:
        yield from tensors_in("", torch.load(file, map_location="cpu", weights_only=True))


def pieces_of(path: Path) -> list[Piece]:
    pieces = []
    for name, tensor in tensors_of(path):
        lanes, statistics = summarize(shards_of(tensor))
        assert statistics is not None
        box = (list(tensor.shape), [0] * tensor.ndim, list(tensor.shape))
        content = lanes[0, : lane_count(tensor.dtype)].tolist()
        pieces.append(
            Piece("checkpoint", name, 0, False, dtype_name(tensor.dtype), *box, content, statistics[0].tolist())
        )
    if not pieces:
        raise RecordError(f"the checkpoint {path} holds no tensors. Name the file, or a DCP or safetensors folder.")
    return pieces


if __name__ == "__main__":
    try:
        print(json.dumps(pieces_of(Path(sys.argv[1]))))
    except AccuracyKitError as refusal:
        sys.exit(str(refusal))
