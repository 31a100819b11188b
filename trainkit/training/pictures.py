"""The pictures of a finished run. No pyplot: it would change a notebook's own figures and backend."""

import io
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor

from trainkit.data.dataset import Split
from trainkit.files import write
from trainkit.training.board import Board
from trainkit.training.progress import Progress
from trainkit.training.setup import Setup

MOST_CLASSES, MOST_POINTS, MISTAKES = 30, 5000, 16


@matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False})  # a class may be named $5-$10
def draw(setup: Setup, progress: Progress, folder: Path, board: Board) -> None:
    """Draws from the model as it stands, on the validation split where there is one: never on the test split."""
    write(folder / "curves.png", png(curves(progress, setup.monitor)))
    name = "val" if "val" in setup.data.splits else "train"
    split, description = setup.data.splits[name], setup.data.description
    answers, y = setup.predictor.answers(split)
    if description.kind == "curve":
        figures = {"fit": fit_of_curve(answers[0], y[0])}
        write(folder / "fit.png", png(figures["fit"]))
    elif not description.classes:
        figures = {"predicted_vs_true": predicted_against_true(answers, y, description.targets)}
    else:
        figures = {"confusion_matrix": confusion(answers.argmax(1), y, description.classes)}
        truth = answers.gather(1, y[:, None])[:, 0]
        worst = [row for row in truth.argsort()[:MISTAKES].tolist() if answers[row].argmax() != y[row]]
        guesses = [(description.classes[y[row]], description.classes[answers[row].argmax()]) for row in worst]
        if worst and description.is_image:
            figures["worst_mistakes"] = gallery(split, worst, guesses)
        elif worst:
            lines = [
                f"row {int(split.rows[row]) + 1}: {true} taken for {guess} (p = {answers[row].max():.2f})"
                for row, (true, guess) in zip(worst, guesses)
            ]
            board.log_text(f"{name}/worst_mistakes", "\n".join(lines), progress.step)
    for title, figure in figures.items():
        board.experiment.add_image(f"{name}/{title}", pixels(figure), progress.step, dataformats="HWC")


def pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels(figure)).save(buffer, "png")
    return buffer.getvalue()


def curves(progress: Progress, monitor: str) -> Figure:
    second = monitor if not monitor.endswith("/loss") else "val/r2"
    panels = [["train/loss", "val/loss"], *[[second]] * (second in progress.latest)]
    figure = Figure((5 * len(panels), 3.6))
    figure.subplots_adjust(left=0.15 / len(panels), right=0.98, bottom=0.14, top=0.95, wspace=0.22)
    for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        shown = []
        for name in names:
            if points := [(row["epoch"], row[name]) for row in progress.history if name in row]:
                colour = "C0" if name.startswith("train") else "C1"
                axes.plot(*zip(*points), color=colour, marker="." if len(points) < 40 else "", label=name)
                shown += [value for _, value in points]
        if shown and min(shown) > 0 and max(shown) > 300 * min(shown):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        axes.axvline(progress.best_epoch, color="grey", linestyle=":", label="best epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlabel("epoch")
        axes.legend()
    return figure


def fit_of_curve(predicted: Tensor, y: Tensor) -> Figure:
    figure = Figure((6, 4))
    axes, x = figure.subplots(), np.linspace(0, 1, len(y))
    axes.plot(x, y, linewidth=4, alpha=0.4, label="target")
    axes.plot(x, predicted, "k--", label="fit")
    axes.legend()
    return figure


def predicted_against_true(predicted: Tensor, y: Tensor, targets: list[str]) -> Figure:
    targets, every = targets[:4], max(1, len(y) // MOST_POINTS)
    figure = Figure((4.5 * len(targets), 4.5), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(targets), squeeze=False)[0]):
        axes.plot(y[::every, index], predicted[::every, index], ".", alpha=0.5)
        axes.axline((float(y[0, index]),) * 2, slope=1, color="grey")
        axes.set(xlabel="true", ylabel="predicted", title=targets[index][:45])
    return figure


def confusion(guess: Tensor, y: Tensor, classes: list[str]) -> Figure:
    """Of the most often confused classes, when there are too many to show."""
    errors = torch.bincount(torch.cat([y[guess != y], guess[guess != y]]), minlength=len(classes))
    shown = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
    counts = ((y[:, None] == shown).float().T @ (guess[:, None] == shown).float()).long().numpy()
    names = [classes[index][:18] for index in shown]
    side, margin = 3.5 + 0.2 * len(names), 0.55 + 0.09 * max(map(len, names))
    figure = Figure((side + margin, side + margin))
    axes = figure.add_axes((margin / (side + margin),) * 2 + ((side - 0.1) / (side + margin),) * 2)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero()):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 2 else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def gallery(split: Split, rows: list[int], guesses: list[tuple[str, str]]) -> Figure:
    images = next(split.read([torch.tensor(rows)]))[0].cpu().float()
    images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    images = images if images.shape[1] == 3 else images[:, :1].expand(-1, 3, -1, -1)
    lines = (len(rows) + 3) // 4
    figure = Figure((7, 1.8 * lines))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 4), ylim=(lines, 0))
    axes.set_axis_off()
    for index, (image, (true, guess)) in enumerate(zip(images, guesses)):
        top, left = divmod(index, 4)
        axes.imshow(image.permute(1, 2, 0), extent=(left + 0.15, left + 0.85, top + 0.97, top + 0.27))
        axes.text(left + 0.5, top + 0.24, f"{true[:20]}\ntaken for {guess[:14]}", ha="center", fontsize=9)
    return figure
