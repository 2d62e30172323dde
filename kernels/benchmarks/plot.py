"""Draw the results that have targets: plot.py IMAGE RESULTS.json..."""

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
        colours = ["#3b7dbf" if result["ratio"] >= result["target"] else "#d9822b" for result in results]
        axes.barh(labels, [result["ratio"] for result in results], color=colours)
        axes.plot(
            [result["target"] for result in results], labels, "k|", markersize=16, markeredgewidth=2, label="target"
        )
        axes.set(xscale="log", xlim=(0.07, 20), title=run["hardware"], xlabel="our speed / the peer's (orange: missed)")
        axes.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
        axes.legend(loc="lower right")
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
