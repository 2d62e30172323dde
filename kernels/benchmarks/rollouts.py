"""What recording adds to a step of TRL's GRPOTrainer, on a Llama of SmolLM2-135M's size with random weights.

python kernels/benchmarks/rollouts.py

Blocks of steps with and without a Recorder take turns in one process. A recording's first steps are left out, since
the costlier checks look at those.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from accuracy_kit import Recorder
from accuracy_kit.readers.registry import open_one

VOCABULARY, LEFT_OUT = 49_152, 4


class Turns(TrainerCallback):
    def __init__(self, folder: Path, block: int) -> None:
        self.folder, self.block, self.recording = folder, block, ExitStack()
        self.seconds: dict[bool, list[float]] = {False: [], True: []}
        self.start = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        turn, place = divmod(state.global_step, self.block + LEFT_OUT)
        if not place:
            self.recording.close()
            if turn % 2:
                self.recording.enter_context(Recorder(given["model"], given["optimizer"], self.folder / str(turn)))
        self.start = now()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        turn, place = divmod(state.global_step - 1, self.block + LEFT_OUT)
        if place >= LEFT_OUT:
            self.seconds[bool(turn % 2)].append(now() - self.start)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer_in(folder: Path, asked: argparse.Namespace, turns: Turns) -> GRPOTrainer:
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=asked.layers, tie_word_embeddings=True, **sizes)
    prompts = [" ".join(f"w{3 + row + at}" for at in range(40 + row % 24)) for row in range(4096)]
    settings = GRPOConfig(
        str(folder / "output"),
        max_steps=2 * asked.rounds * (asked.steps + LEFT_OUT),
        per_device_train_batch_size=asked.rows,
        num_generations=8,
        max_completion_length=asked.tokens,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    return GRPOTrainer(
        LlamaForCausalLM(config),
        lambda completions, **_: [float(text.count("7")) for text in completions],
        settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2"),
        callbacks=[turns],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("layers", 30), ("rows", 32), ("tokens", 64), ("steps", 3), ("rounds", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        turns = Turns(Path(name), asked.steps)
        with turns.recording:
            trainer_in(Path(name), asked, turns).train()
        account = open_one(Path(name) / "1").metadata.checked["rollouts"]
    plain, recorded = (statistics.mean(turns.seconds[side]) for side in (False, True))
    print(f"{account['tried']}, gap {account['mean']:.2g}: {account['gap']}")
    print(f"a step takes {plain:.3f} s, and {recorded:.3f} s when recorded: {recorded / plain - 1:+.1%}")


if __name__ == "__main__":
    main()
