"""The default table model against scikit-learn's default HistGradientBoosting, on the same rows of three splits."""

import argparse
import statistics
from pathlib import Path

import harness
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import trainkit
from trainkit.config.compose import compose
from trainkit.jobs.reading import load_data

# Public tables, most of them from the UCI Machine Learning Repository. The penguins are Palmer Station's.
TABLES = {
    "winequality-red.csv": ["data.target=quality"],
    "penguins.csv": ["data.target=species"],
    "penguins_raw.csv": ["data.target=Species"],
    "adult_train_8000.csv": ["data.target=target"],
    "AirQualityUCI.csv": ["data.target=CO(GT)", "data.missing=[-200]"],
    "breast_cancer_kaggle.csv": ["data.target=diagnosis"],
    "SeoulBikeData_cp1252.csv": ["data.target=Rented Bike Count"],
    "Algerian_forest_fires.csv": ["data.target=Classes"],
    "Concrete_Data.xlsx": ["data.target=Concrete compressive strength"],
    "bike_day.csv": ["data.target=cnt"],
}


def scores(overrides: list[str]) -> tuple[float, float]:
    data = load_data(compose(overrides))
    description = data.description
    train, test = (
        (split.x[split.rows].numpy(), split.targets.numpy().ravel())
        for split in map(data.splits.get, ("train", "test"))
    )
    kind = HistGradientBoostingClassifier if description.target.classes else HistGradientBoostingRegressor
    categorical = [False] * len(description.inputs.center) + [True] * len(description.inputs.levels)
    theirs = kind(categorical_features=categorical, random_state=0).fit(*train).score(*test)
    return trainkit.train(*overrides, quiet=True).metrics[
        "test/accuracy" if description.target.classes else "test/r2"
    ], theirs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help=f"has {', '.join(TABLES)}")
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1, 2], help="values of data.split_seed")
    given, rows = parser.parse_args(), []
    with harness.scratch():
        for name, settings in TABLES.items():
            job = ["data=table", f"data.path={given.folder / name}", *settings]
            ours, theirs = map(
                statistics.fmean, zip(*(scores([*job, f"data.split_seed={seed}"]) for seed in given.splits))
            )
            rows.append([name, ours, theirs])
    rows.append(["mean", *(statistics.fmean(row[column] for row in rows) for column in (1, 2))])
    lines = [[name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours - theirs:+.3f}"] for name, ours, theirs in rows]
    harness.table("Test accuracy or R²", ["table", "trainkit", "boosting", "difference"], lines)
