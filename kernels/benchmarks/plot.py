"""Draw the main results of bench.py: plot.py IMAGE RESULTS.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(image: str, *files: str) -> None:
    figure = Figure(figsize=(6.5 * len(files), 4.6), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        run = json.loads(Path(file).read_text())
        results = [result for result in run["results"] if result["target"]][::-1]
        labels = [f"{result['work']} / {result['peer']}" for result in results]
        axes.barh(labels, [result["ratio"] for result in results], color="#3b7dbf")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlim=(0.1, 25), title=run["hardware"], xlabel="our speed / the peer's")
        axes.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
