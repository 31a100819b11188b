"""Sweeps, as whole processes: against the usual ways to run one, their overhead, and what pruning costs and saves."""

import csv
import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness
import psutil
from harness import HERE, TRAINKIT, run
from speed import SAME, best_way, write_work

RATES = [str(rate / 1e4) for rate in (3, 5, 7, 10, 15, 20, 30, 50)]


def grid(given) -> None:
    fixed = [*harness.fashion(given.fashion), *SAME[1:], "epochs=2", "device=cpu"]
    write_work(fixed)
    loop = sys.executable, HERE / "rivals.py", "plain", "work.pt", *RATES
    multirun = sys.executable, HERE / "stock_multirun.py", "-m", f"+lr={','.join(RATES)}"
    threads = {name: best_way(name)[0] for name in ("plain", "lightning")}
    contenders = {
        "trainkit": lambda: run(*TRAINKIT, "-m", *fixed, f"optim.lr={','.join(RATES)}").seconds,
        "a plain loop over the trials": lambda: run(*loop, OMP_NUM_THREADS=threads["plain"]).seconds,
        "Hydra multirun, stock Lightning": lambda: run(*multirun, OMP_NUM_THREADS=threads["lightning"]).seconds,
    }
    results = harness.interleave(contenders, given.rounds)
    rows = [
        [
            name,
            harness.spread(times, ".1f"),
            harness.spread([theirs / mine for theirs, mine in zip(times, results["trainkit"])]),
        ]
        for name, times in results.items()
    ]
    harness.table("8 trials of 2 epochs, LeNet on Fashion-MNIST", ["", "seconds", "trainkit is × faster"], rows)


def overhead(given) -> None:
    """One worker, and trials of one step, so that all of a trial's time is overhead."""
    tiny = ["-m", "data=curve", "data.size=8", "epochs=1", "sweep.workers=1", "device=cpu", "-q"]
    few = run(*TRAINKIT, *tiny, "optim.lr=range(1,3)").seconds
    start, process, memory = (
        time.perf_counter(),
        subprocess.Popen([*TRAINKIT, *tiny, "optim.lr=range(1,203)", "out=many"]),
        {},
    )
    for number in (20, 100, 200):
        while not Path(f"many/trial_{number:03d}").exists():
            time.sleep(0.02)
        parent = psutil.Process(process.pid)
        memory[number] = sum(each.memory_info().rss for each in (parent, *parent.children())) / 2**20
    process.wait()
    rows = [["seconds a trial", f"{(time.perf_counter() - start - few) / 200:.3f}"]]
    harness.table("Tiny trials", ["", ""], rows + [[f"MB at trial {n}", f"{size:.0f}"] for n, size in memory.items()])


def pruning(given) -> None:
    search = ["-m", "experiment=lenet_search", *harness.fashion(given.fashion), "sweep.trials=32", "data.val_size=0.6"]
    rows = []
    for seed in range(3):
        found = {}
        for prune in ("true", "false"):
            done = run(*TRAINKIT, *search, f"sweep.seed={seed}", f"seed={seed}", f"sweep.prune={prune}")
            with (done.folder / "leaderboard.csv").open() as file:
                best = float(next(csv.DictReader(file))["val/accuracy"])
            steps = sum(harness.Done(0, 0, f"run: {trial}").metrics["step"] for trial in done.folder.glob("trial_*"))
            found[prune] = 100 * best, steps
        (pruned, few), (whole, all_) = found.values()
        rows.append([seed, pruned, whole, whole - pruned, 100 * few / all_])
    rows.append(["mean", *(statistics.fmean(column) for column in list(zip(*rows))[1:])])
    header = ["seed", "pruned val/accuracy %", "unpruned", "points lost", "% of the steps"]
    harness.table(
        "A 32-trial search, LeNet on 24,000 rows of Fashion-MNIST",
        header,
        [[row[0], *(f"{v:.2f}" for v in row[1:])] for row in rows],
    )


if __name__ == "__main__":
    given = harness.parser(__doc__, ["grid", "overhead", "pruning"]).parse_args()
    with harness.scratch():
        for part in given.only:
            globals()[part](given)
