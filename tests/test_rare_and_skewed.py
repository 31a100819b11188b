"""Rare classes, thresholds, and skewed targets."""

import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, build, refused, train
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from trainkit.config.compose import compose
from trainkit.jobs.advice import for_a_rare_class
from trainkit.runs.folder import RunFolder
from trainkit.tasks.ranking import Ranking, all_right

TABLE = ("data=table", "data.path=t.csv", "model.hidden=[16]", "epochs=10", "folds=2")


@pytest.fixture(autouse=True)
def frame():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 1500))
    found = pd.DataFrame({"a": a, "b": b})
    rare = random.random(1500) < 1 / (1 + np.exp(3.8 - 1.5 * a))
    targets = {"y": np.where(rare, "fraud", "ok"), "p": rare * 1, "q": (b + random.normal(size=1500) > 1.5) * 1}
    targets |= {"price": np.exp(2 * a + b + 8), "count": np.maximum(np.round(20 * a), 0)}
    for name, target in targets.items():
        found[name] = target
    found.to_csv("t.csv", index=False)
    return found


def job(*names):
    others = {"y", "p", "q", "price", "count"} - set(names)
    return *TABLE, f"data.target={names[0] if len(names) == 1 else list(names)}", f"data.ignore={sorted(others)}"


def held_out(run, frame, split="test"):
    return frame.iloc[np.load(run.path / "splits.npz")[split]]


@given(st.integers(0, 10**6), st.integers(4, 60), st.sampled_from([3, 10, 1000]))
def test_ranked_scores_are_scikit_learns_and_no_threshold_beats_the_best(seed, rows, distinct):
    random = np.random.default_rng(seed)
    said, true = (random.integers(0, distinct, (rows, 2)) + 0.5) / distinct, random.random((rows, 2)) < 0.3
    true[:2, 0] = True, False
    p, y, grid = said[:, 0], true[:, 0], np.linspace(0.001, 0.999, 7)
    ranking = Ranking(p, y)
    assert ranking.auroc() == pytest.approx(metrics.roc_auc_score(y, p))
    assert ranking.average_precision() == pytest.approx(metrics.average_precision_score(y, p))
    at = grid[seed % 7]
    found = [float(score(at)) for score in (ranking.precision, ranking.recall, ranking.f1)]
    wanted = metrics.precision_recall_fscore_support(y, p > at, average="binary", zero_division=0)[:3]
    assert found == pytest.approx(wanted)
    best = ranking.best(ranking.macro_f1)
    assert float(ranking.macro_f1(best)) == pytest.approx(metrics.f1_score(y, p > best, average="macro"))
    assert ranking.macro_f1(best) >= ranking.macro_f1(grid).max()
    right = all_right(said, true)(grid)
    assert right.tolist() == pytest.approx([((said > each) == true).all(1).mean() for each in grid.tolist()])


def test_the_rare_class_is_the_positive_one_and_probabilities_stay_calibrated(frame, cli):
    run = train(*job("y"), "epochs=30")
    test = held_out(run, frame)
    said, true = run.probabilities(frame)[:, 0], frame.y == "fraud"
    assert said.mean() == pytest.approx(true.mean(), rel=0.2)
    assert run.metrics["test/average_precision"] == pytest.approx(
        metrics.average_precision_score(true[test.index], said[test.index])
    )
    assert "fraud is the positive one" in (run.path / "train.log").read_text()
    heading = cli("runs")[1].splitlines()[0].split()
    assert {"val/loss", "val/f1", "val/auroc", "test/auroc"} <= set(heading)
    assert "test" not in cli("evaluate", run.path, "t.csv")[1]


def test_balanced_weights_are_each_members_own_and_raise_recall(frame):
    for member in build(compose([*job("y"), "folds=3", "loss.weight=balanced", "device=cpu"])).members:
        counts = member.splits["train"].targets.bincount()
        torch.testing.assert_close(member.task.criterion.weight, counts.sum() / (2 * counts))
    plain, balanced = (train(*job("y"), *more) for more in ([], ["loss.weight=balanced"]))
    assert balanced.metrics["val/recall"] > plain.metrics["val/recall"] + 0.3
    assert balanced.evaluate()["test/loss"] == balanced.metrics["test/loss"]
    guess, true = train(*job("p", "q"), "loss.weight=balanced").predict(frame), frame[["p", "q"]]
    assert metrics.recall_score(true, guess, average=None).min() > 0.7


@pytest.mark.parametrize("folds", [1, 2])
def test_a_tuned_threshold_is_used_by_every_score_and_answer(folds, frame):
    plain, run = (train(*job("y"), f"folds={folds}", f"threshold={each}") for each in (0.5, "f1"))
    threshold, test = run.metrics["val/threshold"], held_out(run, frame)
    assert threshold < 0.4 and run.metrics["val/f1"] > plain.metrics["val/f1"]
    guess = np.where(run.probabilities(test)[:, 0] > threshold, "fraud", "ok")
    run.predict_csv(test, written := io.BytesIO())
    assert list(run.predict(test)) == list(guess) == list(pd.read_csv(io.BytesIO(written.getvalue())).prediction)
    for scores in (run.metrics, run.evaluate(), plain.evaluate(test, f"threshold={threshold}")):
        assert scores["test/recall"] == pytest.approx(metrics.recall_score(test.y, guess, pos_label="fraud"))
        assert scores["test/f1"] == pytest.approx(metrics.f1_score(test.y, guess, average="macro"))
    assert set(run.predict(test, "threshold=0.999")) == {"ok"}
    exported = run.export(format="pt2") if folds == 1 else plain.export(None, "pt2", f"threshold={threshold}")
    with zipfile.ZipFile(exported) as archive:
        about = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("a/metadata.json"))))
    assert (about["threshold"], about["positive"]) == (threshold, "fraud")
    assert [bool(for_a_rare_class(RunFolder(each.path))) for each in (plain, run)] == [True, False]


def test_labels_take_a_threshold_too(frame):
    run = train(*job("p", "q"), "threshold=f1", "folds=1")
    for split in ("val", "test"):
        rows = held_out(run, frame, split)
        guess = run.probabilities(rows) > run.metrics["val/threshold"]
        assert np.array_equal(run.predict(rows), guess) and guess.any()
        assert run.metrics[f"{split}/f1"] == pytest.approx(metrics.f1_score(rows[["p", "q"]], guess, average="micro"))


def test_a_log_target_has_small_relative_errors_in_its_own_units(frame):
    plain, run = (train(*job("price"), f"data.scale_target={each}", "epochs=30") for each in ("auto", "log"))
    errors = [np.median(np.abs(each.predict(frame) / frame.price - 1)) for each in (plain, run)]
    assert errors[1] < 0.1 < errors[0]
    test = held_out(run, frame)
    assert run.metrics["test/mae"] == pytest.approx(np.abs(run.predict(test) - test.price).mean(), rel=1e-4)
    counts = train(*job("count"), "data.scale_target=log")
    assert counts.metrics["test/r2"] > 0.3


@pytest.mark.parametrize("folds", [1, 2])
def test_a_quantity_with_no_negative_value_gets_none(folds, frame):
    far = pd.DataFrame({"a": np.linspace(-50, 0, 200), "b": np.tile([-30, 30], 100)})
    run = train(*job("count", "b"), f"folds={folds}", "epochs=3")
    counts, others = run.predict(pd.concat([far, frame])).T
    assert counts.min() == 0 and others.min() < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*TINY, "threshold=0.3"), "needs two classes, or labels"),
        ((*job("y"), "threshold=recall"), "one of f1, accuracy"),
        ((*job("y"), "threshold=f1", "data.val_size=0"), "chosen on validation rows"),
        ((*job("y"), "data.scale_target=log"), "needs a quantity"),
        ((*job("a"), "data.scale_target=log"), "but a goes down to -3."),
        ((*job("price"), "loss.weight=balanced"), "weight"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(arguments, message):
    assert message in refused(*arguments)
