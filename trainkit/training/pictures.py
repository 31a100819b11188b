"""The pictures of a finished run."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainkit.files import write
from trainkit.tasks.pictures import pixels, png
from trainkit.training.board import Board
from trainkit.training.progress import Progress
from trainkit.training.state import State


@matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False})  # a class may be named $5-$10
def draw(state: State, folder: Path, board: Board) -> None:
    """Draws from the model as it stands, on the validation split where there is one: never on the test split."""
    progress = state.progress
    write(folder / "curves.png", png(curves(progress, state.recipe.monitor.name)))
    for tag, figure in state.figures().items():
        if isinstance(figure, str):
            board.log_text(tag, figure, progress.step)
            continue
        board.experiment.add_image(tag, pixels(figure), progress.step, dataformats="HWC")
        if tag.endswith("/fit"):
            write(folder / "fit.png", png(figure))


def curves(progress: Progress, monitor: str) -> Figure:
    losses = [name for name in progress.latest if "loss" in name and "log_loss" not in name][:6]
    second = "val/r2" if monitor in losses else monitor
    panels = [sorted(losses or list(progress.latest)[:6]), *[[second]] * (second in progress.latest)]
    figure = Figure((5 * len(panels), 3.6))
    figure.subplots_adjust(left=0.15 / len(panels), right=0.98, bottom=0.14, top=0.95, wspace=0.22)
    for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        shown = []
        for name in names:
            if points := [(row["epoch"], row[name]) for row in progress.history if name in row]:
                colour = f"C{names.index(name) if names[1:] else int(not name.startswith('train'))}"
                axes.plot(*zip(*points), color=colour, marker="." if len(points) < 40 else "", label=name)
                shown += [value for _, value in points]
        if shown and min(shown) > 0 and max(shown) > 300 * min(shown):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        for epoch in set(progress.best_epochs) - {progress.best_epoch}:
            axes.axvline(epoch, color="grey", linestyle=":")
        axes.axvline(progress.best_epoch, color="grey", linestyle=":", label=f"{'best' if monitor else 'kept'} epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlabel("epoch")
        axes.legend()
    return figure
