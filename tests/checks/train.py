"""Run one tiny training as an ordinary script, and print a checksum of its final weights.

python tests/checks/train.py stale_forward --bug
torchrun --standalone --nproc-per-node 2 tests/checks/train.py tied_stages --bug
"""

import argparse
import os
from pathlib import Path

import torch.distributed as dist

from catalogue import BUGS, ON_TWO_RANKS, TRAININGS, run_training
from tiny_parts import Options


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=sorted(TRAININGS), metavar="NAME", help="one of: %(choices)s")
    parser.add_argument("--bug", action="store_true", help="switch the training's bug on")
    parser.add_argument("--save", type=Path, metavar="PATH", help="where a training that saves writes to")
    parser.add_argument("--save-at", type=int, metavar="K", help="save a checkpoint to resume from after K steps")
    parser.add_argument("--load", type=Path, metavar="PATH", help="resume from this checkpoint")
    arguments = vars(parser.parse_args())
    name = arguments.pop("name")
    options = Options(**arguments)

    if options.bug and name not in BUGS:
        parser.error(f"{name} has no bug to switch on")
    if options.save_at is not None and options.save is None:
        parser.error("--save-at needs --save")
    if name in ON_TWO_RANKS:
        if os.environ.get("WORLD_SIZE") != "2":
            parser.error(f"{name} needs two ranks: start it with torchrun --standalone --nproc-per-node 2")
        dist.init_process_group("gloo")
    print("weights", run_training(name, options))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
