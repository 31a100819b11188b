"""Columns of text and of images, with no backbone."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import REPO, assert_resumes, customers, refused, tickets, train, write, write_photos
from PIL import Image

import trainkit

TEXT = ("data=table", "data.path=t.csv", "folds=1")


def standalone():
    found = {}
    exec(re.search(r"(?s)```python\n(# standalone.py.*?)```", (REPO / "docs/export.md").read_text("utf-8"))[1], found)
    return found["predict"]


def test_prose_is_learned_beside_other_columns_and_explained_and_exported(cli):
    tickets(300).drop(columns=["team", "tags"]).to_csv("t.csv", index=False)
    status, _, err = cli(*TEXT, "data.target=cost", "device=cpu", "epochs=12", "out=run")
    run, new = trainkit.load("run"), tickets(40, seed=1)
    assert status == 0 and "1 text: message" in err and "compiled engine" in Path("run/train.log").read_text()
    assert err.partition("next:\n")[2].splitlines()[0].endswith("data.target=cost device=cpu model=pretrained")
    assert (
        run.metrics["test/r2"] > 0.9 > 0.6 > train(*TEXT, "data.target=cost", "data.ignore=message").metrics["test/r2"]
    )
    assert list(run.explain().importance) == ["message", "hours"]
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"]
    new.assign(message=new.message.mask(new.index == 3)).to_csv("new.csv", index=False)
    np.testing.assert_allclose(standalone()(run.export(), "new.csv")[:, 0], run.predict("new.csv"), rtol=1e-4)


@pytest.mark.parametrize(
    "letters", ["的一是不了人我在有他这为之大来以个中上们", "กขคงจฉชซญดตถทธนบปผพฟ", "абвгд еёжз ийклм нопр"]
)
def test_text_in_any_script_is_found_and_resumes(letters):
    random, y = np.random.default_rng(0), np.arange(150) % 2
    texts = ["".join(random.choice(list(letters[8:]), 24)) + letters[4 * kind : 4 * kind + 4] for kind in y]
    pd.DataFrame({"text": texts, "y": y}).to_csv("t.csv", index=False)
    assert assert_resumes(3, *TEXT, "data.target=y", "epochs=10", "model.hidden=16").metrics["test/auroc"] > 0.95


def test_labels_come_from_text():
    tickets(200)[["message", "tags"]].to_csv("t.csv", index=False)
    assert train(*TEXT[:2], "folds=2", "data.target=tags", "data.task=multilabel").metrics["test/f1"] > 0.95


def test_names_codes_and_idle_prose_change_nothing_unless_asked_for():
    random, frame = np.random.default_rng(0), customers(500)
    frame.to_csv("t.csv", index=False)
    job = *TEXT, "data.target=churn", "epochs=3"
    plain = train(*job)

    def word():
        return "".join(random.choice(list("aeioulmnrst"), 6))

    frame["name"] = [f"{word().title()}, {'Mr' if age > 50 else 'Ms'}. {word().title()}" for age in frame.age]
    frame["ticket"] = [f"A/{random.integers(9)} {random.integers(10**5)}" for _ in frame.age]
    frame["remark"] = [" ".join(word()[:3] for _ in range(9)) for _ in frame.age]
    frame.to_csv("t.csv", index=False)
    run = train(*job)
    assert run.metrics["test/loss"] == plain.metrics["test/loss"]
    assert "name, ticket, remark added nothing" in (run.path / "train.log").read_text()
    assert "1 text: name" in trainkit.check(*job, "data.types.name=text")


def labelled_photos(folder="data", pictures="train_images", count=12, seed=0):
    """A folder of photos with a table beside it, whose ids are their names without a suffix."""
    Path(folder, pictures).mkdir(parents=True)
    files, rows = sorted(Path(write_photos(f"by_class_{seed}", count=count, seed=seed)).glob("*/*")), []
    for number, file in enumerate(np.random.default_rng(seed).permutation(files)):
        red = np.asarray(Image.open(file))[..., 0].mean()
        file.rename(Path(folder, pictures, f"{number}{file.suffix}"))
        rows.append({"id": number, "colour": file.parent.name, "red": red})
    return pd.DataFrame(rows)


def test_a_folder_with_a_table_of_labels_trains_as_images_and_a_test_table_finds_its_own(cli):
    labelled_photos()[["id", "colour"]].to_csv("data/train.csv", index=False)
    new = labelled_photos(pictures="test_images", count=3, seed=1)
    new[["id"]].to_csv("data/test.csv", index=False)
    run = train("data=table", "data.path=data/train.csv", "data.target=colour", "data.augment=flip", "epochs=12")
    assert run.config["model"]["_target_"].endswith("ResNet") and run.config["folds"] == 1
    lines = [line.split(",")[:2] for line in cli("predict", run.path, "data/test.csv")[1].splitlines()]
    assert lines == [["id", "prediction"], *new[["id", "colour"]].astype(str).to_numpy().tolist()]
    answers = cli("predict", run.path, "data/test_images", "--only", "prediction")[1].splitlines()
    assert answers[0] == "id,colour" and [line[0] + line[5:] for line in answers[1:]] == [*map(",".join, lines[1:])]
    assert "Did you mean 'p_red'" in cli("predict", run.path, "data/test.csv", "--only", "p_rd")[2]
    assert "with the columns id, colour" in cli("evaluate", run.path, "data/test_images")[2]
    assert "trainkit predict RUN" in cli("evaluate", run.path, "data/test.csv")[2]
    found = standalone()(run.export(), "data/test.csv", "data/test_images")
    np.testing.assert_allclose(found, run.probabilities("data/test.csv"), atol=1e-4)
    new[["id"]].to_csv("data/other.csv", index=False)
    assert "Say which with data.image_root" in cli("predict", run.path, "data/other.csv")[2]
    assert list(run.predict("data/other.csv", "data.image_root=data/test_images")) == list(new.colour)
    Path("data/train_images/1.png" if Path("data/train_images/1.png").exists() else "data/train_images/1.JPG").unlink()
    assert (
        "train.csv, line 3: there is no image '1'" in cli("evaluate", run.path, "data.image_root=data/train_images")[2]
    )


def test_images_mix_with_numbers_for_a_quantity_and_may_have_gaps():
    frame = labelled_photos(count=30)
    files = [f"train_images/{next(Path('data/train_images').glob(f'{n}.*')).name}" for n in frame.id]
    more = np.random.default_rng(0).normal(0, 60, len(frame))
    frame = pd.DataFrame({"photo": files, "more": more, "y": frame.red + more})
    frame.assign(photo=frame.photo.mask(frame.index == 5)).to_csv("data/t.csv", index=False)
    job = "data=table", "data.path=data/t.csv", "data.target=y"
    assert "cannot take the images in 'photo' beside" in refused(*job, "model=slnn")
    run = assert_resumes(4, *job, "epochs=20", "ema=null")
    assert run.metrics["test/r2"] > 0.85 and set(run.explain().importance) == {"photo", "more"}
    assert min(run.explain().importance.values()) > 10
    write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 1)
            def forward(self, row, photo):
                return super().forward(torch.cat([row, photo.mean((2, 3))], 1))
        """,
    )
    assert train(*job, "model._target_=net.Net", "optim.lr=0.1").metrics["test/r2"] > 0.9


def test_file_names_whose_files_are_not_there_stay_an_id():
    customers(60).assign(customer_id=lambda frame: frame.customer_id + ".jpg").to_csv("t.csv", index=False)
    assert "customer_id (id)" in trainkit.check(*TEXT, "data.target=churn")
