"""The default table run against default CatBoost, if that is installed; on a million rows; and `explain`."""

import argparse
import importlib.util
import os
import statistics
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import samples
from sklearn.metrics import log_loss, roc_auc_score

import trainkit
from trainkit.config.compose import compose
from trainkit.jobs.reading import load_data

# Public tables, most of them from the UCI Machine Learning Repository. docs/performance.md credits the others.
TABLES = {
    "abalone.csv": ["data.target=column9"],
    "credit.csv": ["data.target=default"],
    "diamonds.csv": ["data.target=price"],
    "insurance.csv": ["data.target=charges"],
    "letter.csv": ["data.target=letter"],
    "life.csv": ["data.target=Life expectancy"],
    "mammography.csv": ["data.target=column7"],
    "orange_juice.csv": ["data.target=Purchase"],
    "phoneme.csv": ["data.target=column6"],
    "sacramento.csv": ["data.target=price"],
    "spam.csv": ["data.target=type"],
    "vehicle.csv": ["data.target=Class"],
    "adult_train_8000.csv": ["data.target=target"],
    "AirQualityUCI.csv": ["data.target=CO(GT)", "data.missing=[-200]"],
    "Algerian_forest_fires.csv": ["data.target=Classes"],
    "bike_day.csv": ["data.target=cnt", "data.ignore=[casual,registered]"],
    "breast_cancer_kaggle.csv": ["data.target=diagnosis"],
    "Concrete_Data.xlsx": ["data.target=Concrete compressive strength"],
    "penguins.csv": ["data.target=species"],
    "SeoulBikeData_cp1252.csv": ["data.target=Rented Bike Count"],
    "winequality-red.csv": ["data.target=quality", "data.task=regression"],
}


def ours(job: list[str]) -> tuple[float, float]:
    """The error; and the seconds for the whole run, from reading the file to its pictures."""
    start, found = time.perf_counter(), trainkit.train(*job, quiet=True).metrics
    error = 1 - found["test/auroc"] if "test/auroc" in found else found.get("test/rmse", found["test/loss"])
    return error, time.perf_counter() - start


def theirs(job: list[str]) -> tuple[float, float]:
    """On the columns as trainkit has read them, and all rows outside the test split. Only the fit is timed."""
    import catboost

    data = load_data(compose([*job, "folds=1"]))
    inputs, classes, test = data.description.inputs, len(data.description.target.classes), data.splits["test"]
    labels = list(range(len(inputs.center), inputs.raw_shape[0]))
    x, y = pd.DataFrame(test.x.numpy()).astype(dict.fromkeys(labels, int)), test.y.numpy().ravel()
    rows, held_out = np.sort(np.concatenate([data.splits[name].rows for name in ("train", "val")])), test.rows.numpy()
    kind = catboost.CatBoostClassifier if classes else catboost.CatBoostRegressor
    model = kind(cat_features=labels, thread_count=harness.usable_cores(), verbose=0, allow_writing_files=False)
    seconds, x, y = harness.timed(lambda: model.fit(x.iloc[rows], y[rows])), x.iloc[held_out], y[held_out]
    if not classes:
        return np.sqrt(np.mean((model.predict(x) - y) ** 2)), seconds
    said = model.predict_proba(x)
    return 1 - roc_auc_score(y, said[:, 1]) if classes == 2 else log_loss(y, said, labels=range(classes)), seconds


def compare(folder: Path, splits: list[int], more: list[str]) -> None:
    contenders, found = [ours, *[theirs] * bool(importlib.util.find_spec("catboost"))], {}
    for name in (name for name in TABLES if (folder / name).exists()):
        job = ["data=table", f"data.path={folder / name}", *TABLES[name], f"data.test_size={1 / 3}", *more]
        rounds = [[contender([*job, f"data.split_seed={seed}"]) for contender in contenders] for seed in splits]
        found[name] = np.mean(rounds, 0).T  # (error and seconds, contender)
    ratios = {name: errors[0] / errors[-1] for name, (errors, _) in found.items()}
    rows = [
        [name, *(f"{error:.4g}" for error in errors), f"{ratios[name]:.3f}", *(f"{each:.1f}" for each in seconds)]
        for name, (errors, seconds) in found.items()
    ]
    totals = (f"{each:.1f}" for each in sum(seconds for _, seconds in found.values()))
    rows.append(["all", *[""] * len(contenders), f"{statistics.geometric_mean(ratios.values()):.3f}", *totals])
    names = ["trainkit", "CatBoost"][: len(contenders)]
    harness.table(folder.name, ["", *names, "ratio", *(f"{name}, s" for name in names)], rows)


def million() -> None:
    file = samples.write_table("million.csv", 1_000_000)
    done = harness.run(*harness.TRAINKIT, "data=table", f"data.path={file}", "data.target=label")
    row = [f"{done.seconds:.0f}", f"{done.megabytes:,.0f}", f"{done.metrics['test/auroc']:.4f}"]
    harness.table("A default run on 1,000,000 rows of 30 columns", ["seconds", "peak MB", "test/auroc"], [row])


def planted() -> None:
    """The label follows from n0, n1 and c0. The other 26 columns are noise."""
    rows = []
    for count in (500, 5_000, 50_000):
        job = "data=table", f"data.path={samples.write_table('planted.csv', count)}", "data.target=label"
        start, found = (run := trainkit.train(*job, quiet=True)) and time.perf_counter(), run.explain().importance
        first = ", ".join(f"{name} {value:.3f}" for name, value in list(found.items())[:4])
        rows.append(
            [f"{count:,}", first, set(list(found)[:3]) == {"n0", "n1", "c0"}, f"{time.perf_counter() - start:.1f}"]
        )
    harness.table("explain", ["rows", "the first four columns", "signal first", "seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=lambda text: Path(text).absolute(), help=f"of {', '.join(TABLES)}")
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1, 2], help="values of data.split_seed")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run on those tables")
    parser.add_argument("--also", nargs="+", choices=("million", "planted"), default=[])
    given = parser.parse_args()
    with harness.scratch():
        trainkit.train("epochs=1", quiet=True)  # for its imports
        os.environ["TRAINKIT_CACHE"] = "cache"  # compiling counts
        for folder in given.folders:
            compare(folder, given.splits, given.set)
        for part in given.also:
            globals()[part]()
