"""What a run uses, and where it fails."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import train, write, write_photos
from PIL import Image
from sklearn import metrics

import trainkit

TABLE = ("data=table", "data.path=t.csv", "model.hidden=[32]", "epochs=15", "folds=2")


@pytest.fixture(autouse=True)
def frame(monkeypatch):
    monkeypatch.setattr("trainkit.jobs.explain.SHUFFLED", 1000)
    random = np.random.default_rng(0)
    found = pd.DataFrame({f"noise{n}": random.normal(size=600).round(3) for n in range(4)})
    found["strong"], found["colour"] = random.normal(size=600).round(3), random.choice(list("abcdef"), 600)
    found["day"] = (np.datetime64("2020-01-01") + (days := random.integers(0, 900, 600))).astype(str)
    found["line"] = random.choice(["=1+1", "two\nlines"], 600)
    signal = 3 * found.strong + 3 * found.colour.isin(["a", "b", "c"]) + days / 300 + random.normal(size=600) / 2
    found["amount"], found["kind"] = signal.round(3), np.where(signal > 4, "high", "low")
    Path("t.csv").write_text("A title\n" + found.to_csv(index=False))
    return found


def lines_of(frame):
    return 3 + np.arange(len(frame)) + (frame.line != "=1+1").cumsum().shift(fill_value=0).to_numpy()


def test_classes_get_their_scores_the_signal_first_and_each_mistake_with_its_line(frame, cli):
    run = train(*TABLE, "data.target=kind", "data.ignore=amount", "data.test_size=0.3", "out=run")
    status, out, _ = cli("explain", "run")
    importance, mistakes = pd.read_csv("run/importance.csv"), pd.read_csv("run/mistakes.csv")
    assert status == 0 and list(importance) == ["column", "importance"]
    assert importance.column[0] == "strong" and set(importance.column[1:3]) == {"colour", "day"}
    assert len(importance) == 8
    assert importance.importance.is_monotonic_decreasing
    test = frame.assign(at=lines_of(frame)).iloc[np.load("run/splits.npz")["test"]]
    guess = run.predict(test)
    wrong = test[guess != test.kind].set_index("at").loc[mistakes.line]
    assert len(wrong) == sum(guess != test.kind) > 3 and mistakes.p_truth.is_monotonic_increasing
    assert list(mistakes.strong) == list(wrong.strong) and list(mistakes.truth) == list(wrong.kind)
    assert list(mistakes.prediction) == list(run.predict(wrong))
    assert set(mistakes["line (own)"]) == {"'=1+1", "two\nlines"}
    precision, recall, _, rows = metrics.precision_recall_fscore_support(test.kind, guess)
    words = [line.split() for line in out.splitlines()]
    assert ["high", str(rows[0]), f"{precision[0]:.4g}", f"{recall[0]:.4g}"] in words
    assert ["low", *map(str, metrics.confusion_matrix(test.kind, guess)[1])] in words
    assert "calibration" in out and Image.open("run/explain.png").width > 1500
    assert "is the input too" in cli("explain", "run", "run/mistakes.csv")[2]


def test_a_quantity_gets_its_residuals_on_any_input_or_out_of_fold(frame):
    run = train(*TABLE, "data.target=amount", "data.ignore=kind", "data.test_size=0")
    new = frame[:200].assign(amount=frame.amount + 50 * (frame.index == 17))
    found = trainkit.explain(run.path, new)
    mistakes = pd.read_csv(found.mistakes)
    assert mistakes.strong[0] == new.strong[17] and mistakes.error.abs().is_monotonic_decreasing
    assert mistakes.prediction[0] == pytest.approx(run.predict(new)[17], abs=1e-4)
    found = run.explain()
    errors = pd.read_csv(found.mistakes).error
    assert "600 out-of-fold rows" in str(found) and np.sqrt(np.mean(errors**2)) == pytest.approx(
        run.metrics["val/rmse"]
    )
    # Shuffling a term adds twice its variance to the squared error.
    assert found.importance["strong"] + run.metrics["val/rmse"] == pytest.approx(np.sqrt(2 * 9 + 0.5), rel=0.2)


def test_labels_and_arrays_are_explained_by_place():
    x = np.random.default_rng(0).normal(size=(400, 5))
    np.savez("a.npz", x=x, y=np.stack([x[:, 3] > 0, x[:, 3] + x[:, 1] > 0], 1))
    run = train("data=arrays", "data.path=a.npz", "epochs=2")
    found = run.explain()
    assert list(found.importance)[:2] == ["x3", "x1"]
    rows = pd.read_csv(found.mistakes).row - 1
    assert len(rows) == round(60 * (1 - run.metrics["test/accuracy"])) > 0


def test_images_are_listed_by_file(cli):
    train("data=images", f"data.path={write_photos('photos', count=8)}", "model=mlp", "epochs=10", "out=run")
    write_photos("new", count=2)
    Path("new/red/1.png").rename("new/blue/odd.png")
    status, out, _ = cli("explain", "run", "new")
    assert status == 0 and "importance" not in out and not Path("run/importance.csv").exists()
    assert pd.read_csv("run/mistakes.csv").iloc[:, :3].to_numpy().tolist() == [["new/blue/odd.png", "blue", "red"]]
    run = train("data=images", "data.path=photos", "model=mlp", "epochs=1", "optim.lr=1e-9", "data.test_size=0.5")
    mistakes = pd.read_csv(run.explain().mistakes)
    assert [Path(file).parent.name for file in mistakes.file] == list(mistakes.truth) != []
    assert list(run.predict(list(mistakes.file))) == list(mistakes.prediction)


def test_a_run_with_its_own_loss_is_refused(cli):
    write("own.py", "def loss(model, batch): return model(batch[0]).square().mean()")
    train(*TABLE[:2], "data.target=kind", "epochs=1", "compute_loss._target_=own.loss", "out=run")
    status, _, err = cli("explain", "run")
    assert status == 2 and "cannot explain it" in err
