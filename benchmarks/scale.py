"""Large inputs, as whole processes: a table of a million rows, and an image set larger than the memory it trains in."""

import functools
import statistics
import sys
from pathlib import Path

import harness
import samples
from harness import TRAINKIT, run

PANDAS = (
    "import sys, time, pandas; t = time.perf_counter(); pandas.read_csv(sys.argv[1]); print(time.perf_counter() - t)"
)


def table(given) -> None:
    sizes = (1_000, 100_000, 1_000_000)  # the first stands for start-up
    files = {rows: samples.write_table(f"{rows}.csv", rows) for rows in sizes}
    job = ["data=table", "data.target=label"]
    trained = {
        verb: run(*TRAINKIT, *job, f"data.path={files[100_000]}", "epochs=1", f"folds={folds}").folder
        for verb, folds in {"predict, one model": 1, "predict, four members": 4}.items()
    }
    contenders = {"pandas": lambda: float(run(sys.executable, "-c", PANDAS, files[1_000_000]).out)}
    for rows, file in files.items():
        contenders[f"check {rows}"] = lambda file=file: run(*TRAINKIT, "check", *job, f"data.path={file}")
        for verb, folder in trained.items():
            contenders[f"{verb} {rows}"] = functools.partial(run, *TRAINKIT, "predict", folder, file, "-o", "out.csv")
    results = harness.interleave(contenders, given.rounds)
    pandas, lines = statistics.median(results["pandas"]), []
    for verb in ("check", *trained):
        start_up, small, large = (
            statistics.median(done.seconds for done in results[f"{verb} {rows}"]) for rows in sizes
        )
        peak = max(done.megabytes for done in results[f"{verb} {sizes[-1]}"])
        numbers = (start_up, small, large, (large - start_up) / pandas, (large - start_up) / (small - start_up))
        lines.append([verb, *(f"{number:.1f}" for number in numbers), f"{peak:.0f}"])
    header = [
        "",
        "start-up s",
        "100,000 rows",
        "1,000,000 rows",
        "× pandas, after start-up",
        "× for 10× the rows",
        "peak MB",
    ]
    harness.table(f"30 columns; pandas.read_csv takes {pandas:.2f} s for 1,000,000 rows", header, lines)


def images(given) -> None:
    samples.write_photos("photos", 12_000)
    job = ["data=images", "data.path=photos", "data.size=192", "model=lenet", "epochs=1"]
    rows = []
    for name, command in {"first check": ["check"], "second check": ["check"], "one epoch": []}.items():
        done = run(*TRAINKIT, *command, *job, TRAINKIT_CACHE="cache")
        rows.append([name, f"{done.seconds:.1f}", f"{done.megabytes:.0f}"])
    size = sum(file.stat().st_size for file in Path("cache/images").rglob("*.npy")) / 2**20
    harness.table(f"12,000 photos, in a cache of {size:,.0f} MB", ["", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    given = harness.parser(__doc__, ["table", "images"]).parse_args()
    with harness.scratch():
        for part in given.only:
            globals()[part](given)
