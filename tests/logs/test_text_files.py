"""A key that names a time or a place is passed over only in a file of metrics or of settings."""

import pytest
import torch

from program import status_of


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("predictions.csv", "id,time\n1,{}\n", 1),
        ("generations.jsonl", '{{"date": {}}}\n', 1),
        ("words.json", '{{"save": "word{}"}}', 1),
        ("model_config.yaml", "load: base-{}\n", 1),
        ("metrics.csv", "step,time\n1,{}\n", 0),
        ("hparams.yaml", "output_dir: /runs/{}\n", 0),
    ],
)
def test_it_counts_elsewhere(name, text, status, tmp_path):
    for side in "12":
        (tmp_path / side).mkdir()
        torch.save({"w": torch.ones(2)}, tmp_path / side / "model.pt")
        (tmp_path / side / name).write_text(text.format(side))
    assert status_of("compare", tmp_path / "1", tmp_path / "2") == status
