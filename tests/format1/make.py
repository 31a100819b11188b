"""Writes folders.tar.xz: small run and sweep folders of format 1, their data, and what trainkit 0.1.0 answers on them.

Run it with 0.1.0 on the path: `PYTHONPATH=CHECKOUT_OF_e1eaf89 python tests/format1/make.py`.
"""

import json
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import trainkit
from trainkit.errors import Interrupted
from trainkit.training.learner import Learner

ARCHIVE = Path(__file__).absolute().with_name("folders.tar.xz")
HOME = Path("/tmp/format1")  # the folders store it
NET = """import torch


def Net(in_features, out_features):
    layers = torch.nn.Linear(in_features, 5), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(5, out_features)
    return torch.nn.Sequential(*layers)
"""
COMMON = ["device=cpu", "threads=1", "epochs=2"]
TABLE = ["data=table", "model.hidden=6", "model.embedding=2"]
# For each run: its data, and its settings. Later versions split or read all of this data in another way.
RUNS = {
    "table": ("mixed.csv", [*TABLE, "data.target=y", "data.types.limit=category"]),
    "groups": ("mixed.csv", [*TABLE, "data.target=rate", "data.split=group", "data.split_by=StoreID"]),
    "durations": ("durations.parquet", [*TABLE, "data.target=y"]),
    "images": ("photos", ["data=images", "model=slnn", "model.hidden=3", "data.size=6"]),
    "interrupted": ("series.csv", [*TABLE, "data.target=y", "loss=cross_entropy", "loss.weight=[1,4]"]),
    "own": ("arrays.npz", ["data=arrays", "model=custom", "model._target_=net.Net"]),
    "misread": ("misread.csv", [*TABLE, "data.target=y"]),
}
SWEEP = [*TABLE, "data.path=coarse.csv", "data.target=y", "sweep=random", "sweep.trials=2", "sweep.workers=1"]


def write_data():
    random, count = np.random.default_rng(0), 150

    def pick(*values, count=count):
        return random.choice(values, count)

    rate, days = random.normal(5, 2, count).round(2), pd.to_timedelta(random.integers(0, 9000, count), "D")
    mixed = pd.DataFrame(
        {
            "StoreID": random.integers(100, 130, count),
            "rate": rate,
            "limit": pick("1,000", "5,000", "250"),
            "flag": pick("T", "N", "Y", "F"),
            "metal": pick("Na", "Mg", "Ca"),
            "born": (pd.Timestamp("1955-01-01") + days).strftime("%d-%b-%y"),
            "seen": [f"2021-03-{n % 28 + 1:02d}T{n % 24:02d}:00:00+0{n % 3}:00" for n in range(count)],
            "version": pick("1.2.3", "1.4.1", "2.1.7"),
            "y": np.where(random.random(count) < 0.2, "NA", np.where(rate > 5, "EMEA", "APAC")),
        }
    )
    pd.concat([mixed, mixed[:20]]).to_csv("mixed.csv")
    waits = random.integers(1, 5000, 60)
    durations = pd.DataFrame({"wait": pd.to_timedelta(waits, "s").as_unit("ms"), "y": waits / 7})
    durations.sample(50, random_state=0).to_parquet("durations.parquet")
    walk = np.sin(np.arange(count) / 4) + random.normal(0, 0.1, count)
    series = {"day": pd.date_range("2020-01-01", periods=count), "x": walk.round(2), "y": (walk > 0.8).astype(int)}
    pd.DataFrame(series).to_csv("series.csv", index=False)
    coarse = pd.DataFrame({"a": pick(*"uvw"), "b": pick(1, 2, 3, 4), "c": pick(*"pqr"), "y": pick("hi", "lo")})
    coarse.to_csv("coarse.csv", index=False)
    misread = coarse.assign(a=[*coarse.a[:-1], "Average"], c=rate)
    misread.to_csv("misread.csv", index=False)
    x = random.integers(0, 3, (count, 4)).astype(np.float32)
    np.savez("arrays.npz", x=x, y=(x.sum(1) > 4).astype(int))
    for number in range(40):
        path = Path("photos", "ab"[number % 2], f"{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number if number > 15 else number % 2).random((6, 6))  # many are copies
        kinds = [(noise * 255).astype(np.uint8), (noise * 4095).astype(np.uint16), (noise * 1.01).astype(np.float32)]
        Image.fromarray(kinds[number % 3 * (number > 15)]).save(path)
    Path("net.py").write_text(NET)


def train_until(step, arguments):
    original = Learner._save_if_due

    def stopping(self):
        self.hooks.stop.signal = 2 * (self.progress.step == step)
        original(self)

    Learner._save_if_due = stopping
    with suppress(Interrupted):
        trainkit.train(*arguments, quiet=True)
    Learner._save_if_due = original


def outcome(run):
    weights = torch.load(run.path / "checkpoints/last.ckpt")["state_dict"]
    return {"metrics": run.metrics, "weights": {name: value.tolist() for name, value in weights.items()}}


def answers(name, data, longer):
    run = trainkit.load(name)
    found = {"data": data, "evaluate": run.evaluate()}
    found["predict"] = (run.probabilities(data) if run.classes else run.predict(data)).tolist()
    exported = torch.export.load(run.export("scratch/model.pt2")).module()
    raw = torch.ones(2, *run.preprocess.description.raw_shape, dtype=run.preprocess.center.dtype)
    found["export"] = exported(raw).tolist()
    resumed = trainkit.resume(shutil.copytree(name, f"scratch/{name}"), *longer, quiet=True)
    return found | {"resumed": resumed.leaderboard if name == "sweep" else outcome(resumed)}


def main():
    assert trainkit.__version__ == "0.1.0"
    HOME.mkdir()
    os.chdir(HOME)
    os.environ |= {"TRAINKIT_STATE": str(HOME / "state"), "TRAINKIT_CACHE": str(HOME / "scratch/cache")}
    write_data()
    expected = {}
    for name, (data, settings) in RUNS.items():
        train_until(5 if name == "interrupted" else -1, [*COMMON, *settings, f"data.path={data}", f"out={name}"])
        expected[name] = answers(name, data, ["epochs=3"] * (name != "interrupted"))
    trainkit.sweep(*COMMON, *SWEEP, "optim.lr=interval(0.01,0.1)", "sweep.prune=false", "out=sweep", quiet=True)
    expected["sweep"] = answers("sweep", "coarse.csv", ["sweep.trials=3"])
    Path("expected.json").write_text(json.dumps(expected))
    shutil.rmtree("scratch")
    Path("net.py").unlink()
    for picture in HOME.rglob("*.png"):  # most of the bytes, and nothing reads them
        Image.new("L", (1, 1)).save(picture)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(HOME, ".", filter=lambda member: None if "tfevents" in member.name else member)
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
