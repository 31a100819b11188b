"""Folders that trainkit 0.1.0 made, against the answers that it gave. format1/make.py wrote both."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import REPO, assert_identical, customers, metrics, stop_at, train, weights

import trainkit
from trainkit.runs import kept
from trainkit.runs.folder import Folder

RUNS = ["table", "groups", "durations", "images", "interrupted", "own"]


@pytest.fixture(autouse=True)
def expected(monkeypatch):
    with tarfile.open(REPO / "tests/format1/folders.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.setenv("TRAINKIT_STATE", str(Path("state").absolute()))
    return json.loads(Path("expected.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def as_then(values):
    return {key: value for key, value in values.items() if not key.endswith(("precision", "recall"))}


def close(values):
    """Another processor rounds differently, and so breaks AUROC's ties differently."""
    return {
        key: pytest.approx(value, rel=1e-3, abs=0.02 if "auroc" in key else 1e-4) if isinstance(value, float) else value
        for key, value in values.items()
        if "per_second" not in key
    }


@pytest.mark.parametrize("name", [*RUNS, "sweep"])
def test_it_predicts_evaluates_and_exports_as_it_did_and_is_left_as_it_was(expected, name):
    before, was, run = contents(name), expected[name], trainkit.load(name)
    found = run.probabilities(was["data"]) if run.classes else run.predict(was["data"])
    np.testing.assert_allclose(found, was["predict"], rtol=1e-4, atol=1e-5)
    assert as_then(run.evaluate(None, f"data.path={was['data']}")) == close(was["evaluate"])
    raw = torch.ones(2, *run.preprocess.field.raw_shape, dtype=run.preprocess.center.dtype)
    exported = torch.export.load(run.export("model.pt2")).module()(raw).detach()
    np.testing.assert_allclose(exported, was["export"], rtol=1e-4, atol=1e-5)
    assert contents(name) == before


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_as_it_would_have_and_is_then_of_format_2(expected, name):
    was, longer = expected[name], ["epochs=3"] * (name != "interrupted")
    trainkit.resume(name, f"data.path={was['data']}", *longer, quiet=True)
    assert as_then(metrics(name)) == close(was["resumed"]["metrics"])
    for key, value in weights(name).items():
        np.testing.assert_allclose(value, was["resumed"]["weights"][key], rtol=1e-3, atol=1e-5)
    assert json.loads(Path(name, "run.json").read_text())["format"] == 2
    assert trainkit.load(name).evaluate()["test/loss"] == metrics(name)["test/loss"]


def test_a_stored_run_that_used_a_lightning_modules_forward_alone_goes_on_so():
    source = "import torch, pytorch_lightning as pl\n\nclass Net(pl.LightningModule):\n"
    source += "    def __init__(self):\n        super().__init__()\n        self.layer = torch.nn.Linear(64, 10)\n"
    source += "    def forward(self, x):\n        return self.layer(x.flatten(1))\n"
    Path("lit.py").write_text(source)
    job = "data.size=8", "model._target_=lit.Net", "epochs=1"
    whole = train(*job)
    stop_at(5, train, *job, "out=run")
    Path("run/code/lit.py").write_text(source + "    def training_step(self, batch):\n        raise ValueError\n")
    assert_identical(trainkit.resume("run", quiet=True, trust=True), whole)


def test_a_kill_while_it_is_upgraded_loses_nothing(expected, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Folder, "write_record", lambda *arguments: 1 / 0)
        trainkit.resume("table", "data.path=mixed.csv", "epochs=3", quiet=True)
    trainkit.resume("table", quiet=True)
    assert as_then(metrics("table")) == close(expected["table"]["resumed"]["metrics"])


def test_a_sweeps_new_trials_have_the_rows_and_the_monitor_of_its_old_ones(expected):
    found = trainkit.resume("sweep", "sweep.trials=3", "data.path=coarse.csv", quiet=True).leaderboard
    assert found == [close(row) for row in expected["sweep"]["resumed"]]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--config-dir", "interrupted", "--config-name", "config"],
        ["experiment=interrupted/config.yaml"],
        ["experiment=sweep/best.yaml"],
    ],
)
def test_a_stored_config_takes_no_new_default(cli, arguments):
    pd.read_csv("series.csv")[:-1].to_csv("series.csv", index=False)  # so that no stored rows serve
    out = cli("check", *arguments, "data.path=series.csv")[1]
    assert "best by val/accuracy" in out and "split at random" in out
    out = cli("check", "data=table", "data.path=series.csv", "data.target=y")[1]
    assert "best by val/loss" in out and "split by time" in out


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("table", ["--config-dir", "table", "--config-name", "config"]), ("sweep", ["experiment=sweep/best.yaml"])],
)
def test_a_repeat_on_the_same_data_gives_the_same_scores(cli, expected, name, arguments):
    assert cli(*arguments, f"data.path={expected[name]['data']}", "device=cpu", "out=again")[0] == 0
    assert as_then(metrics("again")) == close(trainkit.load(name).metrics)


def test_a_file_that_was_misread_is_refused_with_that_reason_and_the_run_still_predicts(cli, expected):
    status, _, err = cli("resume", "misread", "data.path=misread.csv", "epochs=3")
    assert status == 2 and "trainkit 0.1 misread it" in err
    found = trainkit.load("misread").probabilities("misread.csv")
    np.testing.assert_allclose(found[:-1], expected["misread"]["predict"], atol=1e-5)


def test_its_code_still_needs_trust_from_anyone_else(cli, monkeypatch):
    monkeypatch.setenv("TRAINKIT_STATE", "another-user")
    assert "--trust" in cli("predict", "own", "arrays.npz")[2]


@pytest.mark.parametrize("folds", [1, 3])
def test_format_2_keeps_each_splits_rows_and_goes_by_them(folds, monkeypatch):
    frame = customers().assign(churn=lambda f: f.churn.mask(f.index % 9 == 0))
    frame.to_csv("t.csv", index=False)
    stop_at(9, train, "data=table", "data.path=t.csv", "data.target=churn", "epochs=2", f"folds={folds}", "out=run")
    rows, stored = dict(np.load("run/splits.npz")), Path("run/splits.npz").read_bytes()
    assert (
        sorted(np.concatenate([rows[name] for name in rows if name != "train" or folds == 1]))
        == frame.dropna().index.tolist()
    )
    Path("run/splits.npz").write_bytes(stored[:200])
    run = trainkit.resume("run", quiet=True)
    np.testing.assert_equal(kept.rows(run._folder), rows)
    monkeypatch.setattr("trainkit.data.splits.Splitter.split", None)
    assert run.evaluate() == pytest.approx(run.evaluate(pd.read_csv("t.csv").iloc[rows["test"]]))
    frame[:200].to_csv("t.csv", index=False)
    with pytest.raises(trainkit.Mistake, match="the data has changed"):
        run.evaluate()
