"""Every task, kind of input, and way to train, in pairs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refused, tickets, train, weights, write, write_photos
from pairs import cases

OWN = """
    import pytorch_lightning as pl
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, out_features=3, masks=False):
            super().__init__()
            flat = [nn.Flatten(), nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, out_features)]
            self.layers = nn.Conv2d(1, 3, 1) if masks else nn.Sequential(*flat)

        def forward(self, x):
            return self.layers(x)

    def compute_loss(model, batch):
        x, y = batch
        output = model(*x) if isinstance(x, tuple | list) else model(x)
        if y.is_floating_point():
            return nn.functional.mse_loss(output, y.reshape(output.shape))
        return nn.functional.cross_entropy(output, y)

    class Module(pl.LightningModule):
        def __init__(self, out_features=3, masks=False):
            super().__init__()
            self.net = Net(out_features, masks)

        def training_step(self, batch):
            return compute_loss(self.net, batch)

        def validation_step(self, batch):
            self.log("val/loss", compute_loss(self.net, batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def rows(kind):
        x = torch.rand(48, 1, 4, 4)
        first, classes = x.flatten(1)[:, :3], (3 * x[:, 0]).long()
        y = {"classes": classes[:, 0, 0], "quantity": first.sum(1), "labels": first.round(), "masks": classes}[kind]
        return torch.utils.data.TensorDataset(x, y)
"""
AXES = {
    "task": ["classes", "quantity", "labels", "masks"],
    "inputs": ["numbers", "text", "images", "dataset"],
    "model": ["mlp", "own", "module", "frozen", "tuned"],
    "folds": ["1", "2"],
    "ema": ["null", "0.9"],
    "compute_loss": ["null", "own"],
}
TARGETS = {"classes": "team", "quantity": "cost", "labels": "tags"}


def has_meaning(case):
    """Masks come from a Dataset, and need a model of the user's."""
    return case["task"] != "masks" or (case["inputs"] == "dataset" and case["model"] in ("own", "module"))


def refusal(choice):
    chosen = set(choice.items())
    reasons = {
        "needs photos, or a table with": choice.get("model") in ("frozen", "tuned")
        and choice.get("inputs") in ("numbers", "dataset"),
        "'ema' does not apply": {("model", "module"), ("ema", "0.9")} <= chosen,
        "'compute_loss' does not apply": {("model", "module"), ("compute_loss", "own")} <= chosen,
        "folds=2 cannot be used": ("folds", "2") in chosen and {("model", "module"), ("compute_loss", "own")} & chosen,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def data(task, inputs):
    kind = ["data.task=multilabel"] * (task == "labels")
    if inputs == "dataset":
        return ["data=custom", "data._target_=own.rows", f"data.kind={task}", *kind]
    frame = tickets(48)
    if inputs == "images":
        frame["photo"] = sorted(map(str, write_photos(Path("photos"), count=16).glob("*/*")))
    column = {"numbers": "hours", "text": "message", "images": "photo"}[inputs]
    frame[[column, TARGETS[task]]].to_csv("t.csv", index=False)
    return ["data=table", "data.path=t.csv", f"data.target={TARGETS[task]}", *kind]


def model(case, request):
    if case["model"] in ("own", "module"):
        name = "Net" if case["model"] == "own" else "Module"
        return [f"model._target_=own.{name}", f"model.masks={case['task'] == 'masks'}"]
    if case["model"] == "mlp":
        return ["model=mlp", "model.dropout=0", "model.hidden=8"]
    hub = request.getfixturevalue("hub")
    backbone = f"model.image={hub}/vit" if case["inputs"] == "images" else f"model.text={hub}/bert"
    return ["model=pretrained", backbone, "model.dropout=0", f"model.finetune={case['model'] == 'tuned'}"]


@pytest.mark.parametrize("case", cases(AXES, refusal, has_meaning), ids=lambda case: "-".join(case.values()))
def test_each_pair_equals_the_plain_path_or_is_refused_with_the_reason(case, request, monkeypatch):
    monkeypatch.setattr("trainkit.jobs.head.EPOCHS", 3)
    write("own.py", OWN)
    job = [*data(case["task"], case["inputs"]), *model(case, request), "epochs=2", "precision=64"]
    job += [f"folds={case['folds']}", *["compute_loss._target_=own.compute_loss"] * (case["compute_loss"] == "own")]
    job += [f"ema={case['ema']}"] * (case["model"] != "module" or case["ema"] != "null")
    if reason := refusal(case):
        assert reason in refused(*job)
        return
    if case["inputs"] == "dataset" and (case["model"] == "module" or case["compute_loss"] == "own"):
        assert case["model"] != "mlp" or "Set model.out_features" in refused(*job)
        job.append(f"model.out_features={1 if case['task'] == 'quantity' else 3}")
    fast, plain = train(*job), train(*job, "fast=false")
    assert np.isfinite(fast.metrics["val/loss"])
    assert fast.metrics["val/loss"] == pytest.approx(plain.metrics["val/loss"], rel=1e-6)
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-5, atol=1e-7)
    assert fast.evaluate() == pytest.approx({name: fast.metrics[name] for name in fast.evaluate()}, nan_ok=True)
