"""Every command and every Python verb, on a usual input and on one ten times its size."""

import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import harness
import samples
from harness import TRAINKIT, run, timed

import trainkit


def start_up(given) -> None:
    contenders = {
        "importing Lightning": lambda: run(sys.executable, "-c", "import pytorch_lightning"),
        "--help": lambda: run(*TRAINKIT, "--help"),
        "--cfg job": lambda: run(*TRAINKIT, "--cfg", "job"),
        "a mistyped key": lambda: run(*TRAINKIT, "optim.lrr=1", expect=2),
        "the main job": lambda: run(*TRAINKIT, "model=lenet", "optim=adam"),
    }
    if given.against:
        contenders["the other version's main job"] = lambda: run(*TRAINKIT, PYTHONPATH=given.against)
    for contender in contenders.values():  # so that each is a second run
        contender()
    results = harness.interleave(contenders, max(given.rounds, 5))
    times = {name: [done.seconds for done in found] for name, found in results.items()}
    training = [30 * 1437 / done.metrics["train/samples_per_second"] for done in results["the main job"]]
    times["the main job's training"] = training
    if given.against:
        pairs = zip(times["the main job"], times["the other version's main job"])
        times["the main job, as a share of the other's"] = [ours / theirs for ours, theirs in pairs]
    harness.table("Start-up", ["", "seconds"], [[name, harness.spread(values)] for name, values in times.items()])


def board(folder: str) -> None:
    with subprocess.Popen(
        [*TRAINKIT, "board", folder, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        server.stdout.readline()
        server.terminate()


def verbs_on(source: str, job: list[str]) -> dict[str, tuple[float, float | None]]:
    """Seconds on the command line, and in a Python process that has its imports behind it."""
    job, grid = [*job, f"data.path={source}", "epochs=2"], "optim.lr=1e-3,3e-3"
    both = {
        "check": (["check", *job], lambda: trainkit.check(*job)),
        "train, 2 epochs": ([*job, "out=all/cli"], lambda: trainkit.train(*job, "out=all/py", quiet=True)),
        "resume, 1 more": (
            ["resume", "all/cli", "epochs=3"],
            lambda: trainkit.resume("all/py", "epochs=3", quiet=True),
        ),
        "evaluate": (["evaluate", "all/cli"], lambda: trainkit.load("all/py").evaluate()),
        "predict, every row": (["predict", "all/cli", source], lambda: trainkit.load("all/py").predict(source)),
        "export, ONNX": (["export", "all/cli"], lambda: trainkit.load("all/py").export()),
        "export, pt2": (["export", "all/cli", "--format", "pt2"], lambda: trainkit.load("all/py").export(format="pt2")),
        "sweep, 2 trials": (["-m", *job, grid], lambda: trainkit.sweep(*job, grid, quiet=True)),
    }
    times = {name: (run(*TRAINKIT, *words).seconds, timed(call)) for name, (words, call) in both.items()}
    shutil.rmtree("all")
    return times


def verbs(given) -> None:
    warm = trainkit.train(
        "data=table", f"data.path={samples.write_table('warm.csv', 200)}", "data.target=label", "epochs=1", quiet=True
    )
    warm.export()
    inputs = {}
    for rows in (20_000, 200_000):
        inputs[f"{rows:,} rows"] = samples.write_table(f"{rows}.csv", rows), ["data=table", "data.target=label"]
    for count in (500, 5_000):
        inputs[f"{count:,} photos"] = samples.write_photos(f"photos{count}", count), ["data=images"]
    found = {name: verbs_on(*arguments) for name, arguments in inputs.items()}
    rows = [
        [verb, *("{:.1f} / {:.1f}".format(*times[verb]) for times in found.values())]
        for verb in next(iter(found.values()))
    ]
    harness.table("Seconds: command line / Python", ["", *found], rows)

    rows = []
    for count in (20, 200):
        for number in range(count):
            shutil.copytree(warm.path, Path(f"runs{count}", str(number)))
        listing = statistics.median(run(*TRAINKIT, "runs", f"runs{count}").seconds for _ in range(3))
        rows.append([count, f"{listing:.2f}", f"{timed(lambda count=count: board(f'runs{count}')):.2f}"])
    harness.table("Seconds", ["runs in the folder", "runs", "board, until it serves"], rows)
    completion = run(*TRAINKIT, "completion", "--line", "trainkit mod")
    print(f"\ninit {run(*TRAINKIT, 'init').seconds:.2f} s; a completion {completion.seconds:.2f} s")


if __name__ == "__main__":
    given = harness.parser(__doc__, ["start_up", "verbs"]).parse_args()
    with harness.scratch():
        for part in given.only:
            globals()[part](given)
