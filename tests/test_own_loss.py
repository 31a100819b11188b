"""compute_loss."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_identical, assert_resumes, plain_loop, refused, scalars, train, weights, write

import trainkit

OWN = """
    import torch
    import torch.nn.functional as F

    def penalised(model, batch, beta=0.0):
        x, y = batch
        output = model(x)
        error = F.cross_entropy(output, y)
        return {"loss": error + beta * output.square().mean(), "error": error, "odd": (y % 2).float().mean()}

    def texts():
        return [{"words": torch.randint(9, (1 + n % 7,)), "name": f"text {n}"} for n in range(50)]

    def joined(items):
        return {"words": torch.cat([item["words"] for item in items]), "names": [item["name"] for item in items]}

    def Words():
        return torch.nn.Embedding(9, 9)

    def by_word(model, batch):
        assert batch["names"][0].startswith("text")
        words = batch["words"]
        words = words[words > 3]  # some batches have none left
        found = {"loss": F.cross_entropy(model(words), words), "mean": words.double().mean(), "weight": len(words)}
        return found | ({"eight": 8} if 8 in words else {})

    class Learned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.log_scale = torch.nn.Parameter(torch.zeros(()))
        def forward(self, model, batch):
            loss = F.cross_entropy(model(batch[0]) * self.log_scale.exp(), batch[1])
            return {"loss": loss, "scale": self.log_scale.exp()}

    def by_row(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def nameless(model, batch):
        return {"total": model(batch[0]).sum()}

    def alone(batch):
        pass
"""
PENALISED = *TINY, "compute_loss._target_=own.penalised"
BY_WORD = "data=custom data._target_=own.texts data.collate=own.joined model._target_=own.Words precision=64"
BY_WORD = *BY_WORD.split(), "compute_loss._target_=own.by_word", "epochs=2", "batch_size=12", "clip_norm=0.1"


@pytest.fixture(autouse=True)
def own_code():
    write("own.py", OWN)


def test_it_trains_as_written_and_reports_each_key_for_every_split(cli):
    def loss(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output, batch[1]) + 0.5 * output.square().mean()

    job = *PENALISED, "compute_loss.beta=0.5", "monitor=val/error", "fast=false"
    run = assert_resumes(30, *job)
    torch.testing.assert_close(weights(run), plain_loop(job, loss), rtol=0, atol=0)
    assert {f"{split}/{name}" for split in ("train", "val", "test") for name in ("loss", "error")} <= set(run.metrics)
    assert run.metrics["train/odd"] == pytest.approx(0.5, abs=0.01) and len(scalars(run, "train/error")) == 2
    assert "loss" not in run.config and run.model(run.preprocess(torch.zeros(1, 1, 8, 8))).shape == (1, 10)
    assert all(
        "trainkit.load(RUN).model" in cli(*words)[2] for words in (["export", run.path], ["predict", run.path, "."])
    )
    assert cli("--config-dir", run.path, "--config-name", "config", "out=again")[0] == 0
    torch.testing.assert_close(weights("again"), weights(run), rtol=0, atol=0)


def test_a_weight_makes_means_over_things_in_one_batch_in_parts_and_on_two_ranks():
    whole = train(*BY_WORD)
    expected = plain_loop(BY_WORD, lambda model, b: F.cross_entropy(model(kept := b["words"][b["words"] > 3]), kept))
    torch.testing.assert_close(weights(whole), expected)
    in_parts = train(*BY_WORD, "batch_size=2", "accumulate=6", "device.count=2")
    torch.testing.assert_close(weights(in_parts), expected)
    for name in ("train/loss", "train/mean", "train/eight", "val/loss", "test/mean"):
        assert in_parts.metrics[name] == pytest.approx(whole.metrics[name])


@pytest.mark.usefixtures("slow_rows")
def test_batches_come_from_workers_as_they_are():
    write("own.py", OWN.replace("range(50)", "range(150)"))
    assert_identical(train(*BY_WORD), train(*BY_WORD, "data.workers=0"))


def test_its_parameters_are_trained_and_kept_with_the_best_weights():
    run = assert_resumes(30, *TINY, "compute_loss._target_=own.Learned", "ema=0.9")
    assert run.evaluate()["test/scale"] == run.metrics["test/scale"] == run.metrics["val/scale"] > 1.02
    started = train(*TINY, "compute_loss._target_=own.Learned", f"init={run.path}", "optim.lr=1e-9")
    assert started.metrics["val/scale"] == pytest.approx(run.metrics["val/scale"])


def test_under_lbfgs_all_keys_are_of_the_same_weights():
    run = train(*PENALISED, "optim=lbfgs", "batch_size=full", "epochs=1")
    assert run.metrics["train/error"] == pytest.approx(run.metrics["train/loss"])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("loss=mse", "compute_loss takes its place"),
        ("compute_loss.betta=1", "Did you mean 'beta'"),
        ("monitor=val/eror", "val/error"),
        ("monitor=val/odd", "monitor_mode=max"),
        ("compute_loss._target_=own.by_row", "shape (3,)"),
        ("compute_loss._target_=own.nameless", "gives the keys total"),
        ("compute_loss._target_=own.alone", "must take 2 arguments"),
    ],
)
def test_a_mistake_is_named_before_training(overrides, words):
    assert words in refused(*PENALISED, *overrides.split())


def test_a_sweep_over_its_keys_needs_a_monitor():
    job = *PENALISED, "device=cpu", "compute_loss.beta=5,0", "sweep.workers=1"
    with pytest.raises(trainkit.Mistake, match="do not compare"):
        trainkit.sweep(*job, quiet=True)
    found = trainkit.sweep(*job, "monitor=val/error", quiet=True)
    assert [row["compute_loss.beta"] for row in found.leaderboard] == [0, 5]
    assert train(f"experiment={found.path}/best.yaml").metrics["val/error"] == found.best.metrics["val/error"]
