"""Draws the backend's gain on whole models. Needs matplotlib.

python -m benchmarks.pytorch.compiled_models --json rows.jsonl
python -m benchmarks.pytorch.chart_models models.svg rows.jsonl
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("rows", type=Path)
    settings = parser.parse_args()
    rows = [row for row in map(json.loads, settings.rows.read_text().splitlines()) if row["contest"] == "constant"]
    gains = {(row["model"], row["batch"] > 1): row["graph"]["gain"] for row in rows}
    models = sorted({model for model, _ in gains}, key=lambda model: gains[model, False] * gains[model, True])
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    for large, shift, label, color in ((False, 0.2, "batch 1", "#9ecae1"), (True, -0.2, "a large batch", "#2171b5")):
        places = [place + shift for place in range(len(models))]
        bars = axes.barh(places, [gains[model, large] for model in models], 0.38, label=label, color=color)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_yticks(range(len(models)), models)
    axes.set_xlabel(
        f"speed against torch.compile with freezing, in CUDA graphs, on an {rows[0]['versions'].split(',')[0]}"
    )
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(settings.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
