"""Time the kernels beside their peers in one run, and print a Markdown table."""

import argparse
import json
from pathlib import Path

import torch

import passes
import steps

GROUPS = {"norm": passes.norms, "digest": passes.digests, "combine": passes.combines, "step": steps.steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="for us and for torch; xxh3 and xsum have one")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--json", type=Path, help="also write the results here, for plot.py")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    torch.set_num_threads(options.threads)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, threads: {options.threads}"
    print(f"{hardware}, torch {torch.__version__}\n")
    print("| Work | Ours | Peer | Peer's | Speed ratio | Target |\n|---|---|---|---|---|---|")
    results = []
    for result in (result for group in options.only for result in GROUPS[group](device)):
        target = f"{result.target:.2g}{', missed' if result.ratio < result.target else ''}" if result.target else ""
        cells = [result.work, result.ours, result.peer, result.theirs, f"{result.ratio:.2f}", target]
        print(f"| {' | '.join(cells)} |", flush=True)
        results.append(result._asdict())
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware, "results": results}))


if __name__ == "__main__":
    main()
