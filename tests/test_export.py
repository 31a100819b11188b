"""The manual's script gives `predict`'s answers from the exported file alone."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import REPO, train
from PIL import Image


@pytest.fixture
def standalone(monkeypatch):
    code = re.search(r"(?s)```python\n(.*?)```", (REPO / "docs/export.md").read_text(encoding="utf-8"))[1]

    def predict(*arguments):
        with monkeypatch.context() as patch:
            for name in ("trainkit", "torch"):
                patch.setitem(sys.modules, name, None)
            exec(code, script := {})
            return script["predict"](*arguments)

    return predict


def every_type(count, seed):
    random = np.random.default_rng(seed)

    def pick(*values):
        return random.choice(values, count)

    days = pd.Timestamp("1950-01-01") + pd.to_timedelta(random.integers(0, 18_000 * 1440, count), "min")
    return pd.DataFrame(
        {
            "rate": np.where(
                random.random(count) < 0.2, pick("-200", "-200.0", "?", "", "Unknown"), random.normal(size=count)
            ),
            "price": pick("$1,234.50", "(12)", "45%", "7", "−1.2", "3.50-"),
            "paper": pick("Yes", "No", "yes", "N", "NA"),
            "flag": pick("1.0", "0.0"),
            "plan": pick("Basic", " basic ", "Größe", "gold  plus.", "ＢＡＳＩＣ", "unknown", ""),
            "gene": pick("AA", "Aa", "aa"),
            "region": pick("NA", "EMEA", "APAC"),
            "site": pick("02134", "01002", "7"),
            "born": days.strftime("%d-%b-%y"),
            "paid": np.where(random.random(count) < 0.1, "", days.strftime("%d/%m/%Y %H:%M")),
            "iso": np.where(random.random(count) < 0.05, "9999-12-31", days.strftime("%Y-%m-%d")),
            "compact": days.strftime("%Y%m%d"),
            "short": days.strftime("%y-%m-%d"),
            "wait": pd.to_timedelta(random.integers(0, 10**6, count), "s"),
            "seen": days.strftime("%Y-%m-%dT%H:%M:%S") + pick("+02:00", "+02:00", "Z", "-05:30"),
            "at": days.strftime("%I:%M %p"),
            "y": random.normal(size=count),
        }
    )


def test_every_column_type(standalone):
    every_type(200, 0).to_csv("t.csv", index=False)
    settings = (
        "data.missing=[-200,unknown]",
        "data.types.site=category",
        "data.types.price=number",
        "data.types.flag=boolean",
    )
    run = train("data=table", "data.path=t.csv", "data.target=y", "epochs=3", "optim.lr=0.05", *settings)
    assert {column["type"] for column in run.preprocess.field.columns} == {
        "number",
        "category",
        "boolean",
        "date",
        "time",
    }
    new = every_type(100, 1).iloc[:, ::-1]
    new.loc[:3, ["site", "plan", "paper"]] = "2134", "never seen", "TRUE"
    new.to_csv("new.csv", index=False)
    expected = run.predict("new.csv")
    np.testing.assert_allclose(standalone(run.export(), "new.csv")[:, 0], expected, atol=1e-4 * expected.std())


def test_images(standalone):
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for number in range(20):
        path = Path("p", "ab"[number % 2], str(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = random.integers(0, 256, (90, 120, 4), np.uint8)
        grey = noise[..., 0]
        kinds = [noise[..., :3], noise, grey, grey.astype(np.uint16) * 16, grey / np.float32(250)]
        suffix = ["jpg", "png", "gif", "png", "tif"][number % 5]
        Image.fromarray(kinds[number % 5]).save(f"{path}.{suffix}", **{"exif": exif} if suffix == "jpg" else {})
    run = train("data=images", "data.path=p", "data.size=16", "model=slnn", "model.hidden=8", "epochs=2")
    files = sorted(Path("p").glob("*/*"))
    np.testing.assert_allclose(standalone(run.export(), files), run.probabilities(files), atol=1e-5)
