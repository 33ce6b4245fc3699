"""The README's chart: `python -m benchmarks.pacing_proof.chart RESULTS.json PICTURE.png`."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pacing_proof.load import PERIOD_S, one_period
from sweetspot.charts import save

_RATES, _PACES = (1, 5), ("stock", "25 ms", "50 ms")


def median_answer_s(run):
    first_s = run["requests"][0][0]
    return np.median(
        [end_s - start_s for start_s, _, end_s, *_ in run["requests"] if end_s and start_s < first_s + PERIOD_S]
    )


def draw(results, path):
    figure = Figure(figsize=(7.4, 3), layout="constrained")
    axes = figure.subplots()
    for per_second in _RATES:
        names = [name for name in _PACES if f"{name} {per_second}/s" in results["runs"]]
        runs = [results["runs"][f"{name} {per_second}/s"] for name in names]
        points = [(median_answer_s(run), run["joules"] / len(one_period(per_second))) for run in runs]
        label = f"{per_second} request{'s' * (per_second > 1)} a second"
        (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=label)
        for name, point in zip(names, points, strict=True):
            text = "stock vLLM" if name == "stock" else f"{name}: {point[1] / points[0][1]:.2f}×"
            axes.annotate(text, point, (6, 6), textcoords="offset points", color=line.get_color())
    axes.set(xlabel="median time for a whole answer (s)", ylabel="joules a request, with idle")
    axes.set(xlim=(0, 1.17 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    save(figure, path)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
