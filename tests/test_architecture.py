"""The architecture page's way to add a field and a task: each is one file, in toy/, and nothing else changes."""

import numpy as np
import pytest
import torch
import toy.heading  # noqa: F401
from helpers import assert_resumes, train, write

import trainkit

SOURCE = """
    import numpy as np

    from trainkit.data.assemble import assemble
    from trainkit.data.description import Description
    from trainkit.data.fields import Array, Field

    def winds(splitter):
        x = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
        description = Description("arrays", Array([2], "float32"), Field.KINDS["angle"]())
        y = description.target.encode(np.degrees(np.arctan2(x[:, 0], x[:, 1])), "winds")
        return assemble("winds", description, {"train": (x, y)}, splitter)
"""


def test_a_new_field_and_task_train_resume_predict_evaluate_and_export(cli):
    write("source.py", SOURCE)
    job = "data=custom", "data._target_=source.winds", "model=mlp", "epochs=15"
    run = assert_resumes(20, *job)
    assert run.metrics["test/degrees_error"] < 5 and "compiled engine" in (run.path / "train.log").read_text()
    assert train(*job, "fast=false").metrics["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=0.02)

    x, wanted = np.array([[1, 0], [0, -1], [-1, 0]], np.float32), [90, 180, 270]
    stored = trainkit.load(run.path)
    assert stored.predict(x) == pytest.approx(wanted, abs=5)
    assert stored.evaluate((x, np.array(wanted) + 360))["test/degrees_error"] < 5
    np.save("x.npy", x)
    assert cli("predict", run.path, "x.npy")[1].splitlines()[0] == "row,degrees"
    exported = torch.export.load(stored.export(format="pt2")).module()
    assert exported(torch.from_numpy(x))[:, 0].tolist() == pytest.approx(stored.predict(x), abs=1e-3)
