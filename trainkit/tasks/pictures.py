"""Figures of a model's answers. No pyplot: it would change a notebook's own figures and backend."""

import io

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

MOST_CLASSES, LONGEST_NAME, IN_A_STRIP = 30, 18, 8


def fit_of_curve(predicted: Tensor, y: Tensor) -> Figure:
    figure = Figure((6, 4))
    axes, x = figure.subplots(), np.linspace(0, 1, len(y))
    axes.plot(x, y, linewidth=4, alpha=0.4, label="target")
    axes.plot(x, predicted, "k--", label="fit")
    axes.legend()
    return figure


def predicted_against_true(predicted: Tensor, y: Tensor, targets: list[str]) -> Figure:
    figure = Figure((4.5 * len(targets), 4.5), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(targets), squeeze=False)[0]):
        axes.plot(y[:, index], predicted[:, index], ".", alpha=0.5)
        axes.axline((float(y[0, index]),) * 2, slope=1, color="grey")
        axes.set(xlabel="true", ylabel="predicted", title=targets[index][:45])
    return figure


def pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels(figure)).save(buffer, "png")
    return buffer.getvalue()


def confusion(guess: Tensor, y: Tensor, classes: list[str]) -> Figure:
    side, margin = 3.5 + 0.2 * min(len(classes), MOST_CLASSES), 0.55 + 0.09 * min(max(map(len, classes)), LONGEST_NAME)
    figure = Figure((side + margin, side + margin))
    axes = figure.add_axes((margin / (side + margin),) * 2 + ((side - 0.1) / (side + margin),) * 2)
    draw_confusion(guess, y, classes, axes)
    return figure


def draw_confusion(guess: Tensor, y: Tensor, classes: list[str], axes: Axes) -> None:
    """Of the most often confused classes, when there are too many to show."""
    errors = torch.bincount(torch.cat([y[guess != y], guess[guess != y]]), minlength=len(classes))
    shown = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
    counts = ((y[:, None] == shown).float().T @ (guess[:, None] == shown).float()).long().numpy()
    names = [classes[index][:LONGEST_NAME] for index in shown]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero()):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 2 else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="true")


def gallery(images: Tensor, guesses: list[tuple[str, str]]) -> Figure:
    lines = (len(guesses) + 3) // 4
    figure = Figure((7, 1.8 * lines))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 4), ylim=(lines, 0))
    axes.set_axis_off()
    for index, (image, (true, guess)) in enumerate(zip(_as_colour(images), guesses)):
        top, left = divmod(index, 4)
        axes.imshow(image, extent=(left + 0.15, left + 0.85, top + 0.97, top + 0.27))
        axes.text(left + 0.5, top + 0.24, f"{true[:20]}\ntaken for {guess[:14]}", ha="center", fontsize=9)
    return figure


def strips(rows: dict[str, Tensor]) -> Figure:
    """A line of images (n, channels, height, width) for each name."""
    count = min(IN_A_STRIP, *map(len, rows.values()))
    figure = Figure((0.4 + 1.2 * count, 1.2 * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, count), ylim=(len(rows), 0))
    axes.set_axis_off()
    for top, (name, images) in enumerate(rows.items()):
        axes.text(-0.15, top + 0.5, name, rotation=90, ha="center", va="center", fontsize=9)
        for left, image in enumerate(_as_colour(images[:count])):
            axes.imshow(image, extent=(left + 0.03, left + 0.97, top + 0.97, top + 0.03))
    return figure


def _as_colour(images: Tensor) -> Tensor:
    """(n, height, width, 3), from 0 to 1."""
    images = images.cpu().float()
    images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    return (images if images.shape[1] == 3 else images[:, :1].expand(-1, 3, -1, -1)).permute(0, 2, 3, 1)
