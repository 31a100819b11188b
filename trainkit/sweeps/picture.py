"""The score against each swept key."""

import math

import matplotlib
from matplotlib.figure import Figure

from trainkit.config.space import Plan
from trainkit.console import cell
from trainkit.files import replacing
from trainkit.runs.folder import SweepFolder
from trainkit.sweeps.standings import Row


@matplotlib.rc_context({"text.parse_math": False})
def draw(folder: SweepFolder, plan: Plan, rows: list[Row]) -> None:
    monitor = plan.monitor or ""
    rows = [row for row in rows if row[monitor] is not None]
    columns = min(len(plan.space), 4)
    lines = math.ceil(len(plan.space) / columns)
    figure = Figure((1 + 3.4 * columns, 3.5 * lines), layout="constrained")
    for index, (key, values) in enumerate(plan.space.items()):
        axes = figure.add_subplot(lines, columns, index + 1, xlabel=key, ylabel="" if index % columns else monitor)
        if "choices" in values and len(values["choices"]) <= 12:
            xs = [values["choices"].index(row[key]) for row in rows]
            names = [cell(choice)[-20:] for choice in values["choices"]]
            axes.set_xticks(range(len(names)), names, rotation=30 * (sum(map(len, names)) > 30))
            axes.set_xlim(-0.5, len(names) - 0.5)
        else:
            xs = [row[key] if isinstance(row[key], int | float) else cell(row[key]) for row in rows]
            if values.get("log"):
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter("" if values["high"] > 10 * values["low"] else "{x:g}")
        for status, style in (("pruned", {"marker": "x", "color": "grey"}), ("finished", {"alpha": 0.7})):
            if points := [(x, row[monitor]) for x, row in zip(xs, rows) if row["status"] == status]:
                axes.scatter(*zip(*points), label=status, **style)
        axes.scatter(xs[0], rows[0][monitor], s=160, marker="*", color="C1", label="winner")
        if not index:
            axes.legend()
    with replacing(folder.path / "sweep.png") as file:
        figure.savefig(file, format="png")
