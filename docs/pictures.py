"""Draw the manual's two pictures.

python docs/pictures.py                # ragged.png
python docs/pictures.py programs.json  # also programs.png, from `perf.programs --json`
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

FOLDER = Path(__file__).parent
LENGTHS, COLOURS = [5, 2, 3], ["#7db3e0", "#f4b36a", "#8fcf8f"]
# A bar's label, and the program and the start of the work whose sizes it averages.
BARS = {
    "darts RNNModel, training": ("darts", "RNNModel fit"),
    "darts BlockRNNModel, training": ("darts", "BlockRNNModel fit"),
    "darts BlockRNNModel, predicting": ("darts", "BlockRNNModel predict"),
    "neuralforecast LSTM, training": ("neuralforecast", "fit"),
    "neuralforecast LSTM, predicting": ("neuralforecast", "predict"),
    "pytorch-forecasting DeepAR, training": ("deepar", "fit"),
    "pytorch-forecasting DeepAR, predicting": ("deepar", "predict"),
    "BiLSTM with pytorch-crf, training": ("tagger", "train"),
    "flair tagger, predicting": ("flair", "32 in a batch"),
    "sb3-contrib RecurrentPPO, learning": ("ppo", "learn"),
    "transformers Mamba, reading a prompt": ("transformers", "Mamba prompt"),
    "transformers Mamba, generating": ("transformers", "Mamba generate"),
    "Keras BiLSTM on TensorFlow, training": ("keras-tensorflow", "tensorflow BiLSTM fit"),
    "Keras BiLSTM on JAX, training": ("keras-jax", "jax BiLSTM fit"),
}


def draw_cell(axes: Axes, x: float, y: float, colour: str, text: str) -> None:
    axes.add_patch(Rectangle((x, y), 0.92, 0.92, color=colour))
    axes.text(x + 0.46, y + 0.46, text, ha="center", va="center")


def draw_ragged() -> None:
    figure = Figure((9, 2.3), layout="constrained")
    padded, ragged = figure.subplots(1, 2, width_ratios=[max(LENGTHS), sum(LENGTHS)])
    for number, (length, colour) in enumerate(zip(LENGTHS, COLOURS, strict=True)):
        for step in range(max(LENGTHS)):
            name, row = f"{'abc'[number]}{step}", len(LENGTHS) - 1 - number
            draw_cell(padded, step, row, *((colour, name) if step < length else ("#e6e6e6", "pad")))
            if step < length:
                draw_cell(ragged, sum(LENGTHS[:number]) + step, 1, colour, name)
    ragged.text(sum(LENGTHS) / 2, 0.45, f"with the lengths {LENGTHS}", ha="center")
    titles = [f"Padded: {max(LENGTHS) * len(LENGTHS)} rows", f"Ragged: {sum(LENGTHS)} rows"]
    for axes, title, width in zip(
        (padded, ragged), titles, (max(LENGTHS), sum(LENGTHS)), strict=True
    ):
        axes.set(xlim=(-0.3, width + 0.3), ylim=(0, len(LENGTHS)), aspect="equal", title=title)
        axes.axis("off")
    figure.savefig(FOLDER / "ragged.png", dpi=100)


def draw_programs(tables: dict[str, list[dict[str, str]]]) -> None:
    gains = {}
    for label, (program, work) in BARS.items():
        rows = [
            row for row in tables[program] if row["threads"] == "1" and row["work"].startswith(work)
        ]
        gains[label] = geometric_mean([float(row["enable"]) for row in rows])
    labels = sorted(gains, key=gains.__getitem__)
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Times as fast as without cyops, on one core")
    bars = axes.barh(labels, [gains[label] for label in labels], color=COLOURS[0])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.07, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Whole programs on cyops, unedited", fontweight="bold")
    figure.savefig(FOLDER / "programs.png", dpi=100)


if __name__ == "__main__":
    draw_ragged()
    for path in sys.argv[1:]:
        draw_programs(json.loads(Path(path).read_text()))
