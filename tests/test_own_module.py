"""The user's own LightningModule."""

import runpy
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import assert_identical, assert_resumes, metrics, refused, scalars, train, weights, write

import trainkit

OWN = """
    import pytorch_lightning as pl
    import torch
    import torch.nn.functional as F
    from pytorch_lightning.callbacks import EarlyStopping
    from torch.utils.data import DataLoader, TensorDataset, random_split

    def rows():
        x = torch.randn(150, 64, generator=torch.Generator().manual_seed(0))
        return TensorDataset(x, x[:, :10].argmax(1))

    class Lit(pl.LightningModule):
        def __init__(self, lr=0.05):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 10))
            self.lr = lr
        def step(self, batch, split):
            output = self.net(batch[0])
            loss = F.cross_entropy(output, batch[1])
            self.log_dict({f"{split}_loss": loss, f"{split}_acc": (output.argmax(1) == batch[1]).float().mean()})
            return loss
        def training_step(self, batch):
            return self.step(batch, "train")
        def validation_step(self, batch):
            self.step(batch, "val")
        def test_step(self, batch):
            self.step(batch, "test")
            self.logger.experiment.add_text("tested", "yes")
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.lr)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]

    class Data(pl.LightningDataModule):
        def __init__(self, batch_size=10):
            super().__init__()
            self.batch_size = batch_size
        def setup(self, stage):
            self.parts = random_split(rows(), [90, 30, 30])
            open("held-out", "a").write(f"{self.parts[2].indices}\\n")
        def train_dataloader(self):
            return DataLoader(self.parts[0], self.batch_size, shuffle=True)
        def val_dataloader(self):
            return DataLoader(self.parts[1], 20)
        def test_dataloader(self):
            return DataLoader(self.parts[2], 20)

    def loaders(batch_size):
        return DataLoader(rows(), batch_size, shuffle=True), DataLoader(rows(), 150)

    class Whole(Lit):
        def train_dataloader(self):
            return DataLoader(rows(), 50)

    class Late(Lit):
        def __init__(self):
            pl.LightningModule.__init__(self)
            self.lr, self.mark = 0.05, None
        def setup(self, stage):
            self.net = torch.nn.Linear(len(self.trainer.datamodule.parts[0][0][0]), 10)
        def on_validation_epoch_start(self):
            self.mark = self.current_epoch
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mark"] = self.mark
        def on_load_checkpoint(self, checkpoint):
            self.mark = checkpoint["mark"]
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    class Normed(Lit):
        def __init__(self):
            super().__init__()
            self.net.append(torch.nn.BatchNorm1d(10))

    def made():
        return Lit()
"""
LIT = "model._target_=own.Lit", "epochs=3"
WITH_DATA = *LIT, "data=custom", "data._target_=own.Data"


@pytest.fixture(autouse=True)
def own_code(monkeypatch):
    write("own.py", OWN)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("overrides", "options", "stop"),
    [
        ("", {}, 9),
        ("accumulate=2 clip_norm=0.5", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}, 7),
        ("precision=64", {"precision": 64}, 0),
        ("trainer.val_check_interval=4 trainer.max_steps=20", {"val_check_interval": 4, "max_steps": 20}, 13),
    ],
)
def test_it_trains_as_under_stock_lightning_and_resumes_exactly(overrides, options, stop):
    run = assert_resumes(stop, *WITH_DATA, *overrides.split(), "log_every=2")
    assert len(set(Path("held-out").read_text().splitlines())) == 1
    assert scalars("stopped", "train_loss") == scalars(run, "train_loss")
    own = runpy.run_path("own.py")
    pl.seed_everything(0)
    module = own["Lit"]().to(torch.float64 if options.get("precision") else torch.float32)
    pl.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False, **options).fit(
        module, own["Data"]()
    )
    torch.testing.assert_close(weights(run), module.state_dict(), rtol=0, atol=0)
    assert run.metrics["val_loss"] == pytest.approx(min(value for _, value in scalars(run, "val_loss")))
    assert run.evaluate() == {name: run.metrics[name] for name in ("test_loss", "test_acc")}
    assert not {"optim", "loss", "schedule", "batch_size"} & set(run.config)


def test_it_is_extended_repeated_listed_and_started_from(cli):
    longer, run = train(*WITH_DATA, "monitor=val_acc"), train(*WITH_DATA, "monitor=val_acc", "epochs=2")
    assert_identical(trainkit.resume(run.path, "epochs=3", quiet=True), longer)
    assert longer.metrics["val_acc"] == pytest.approx(max(value for _, value in scalars(longer, "val_acc")))
    status, out, _ = cli("--config-dir", run.path, "--config-name", "config", "out=again")
    assert status == 0 and out.split()[:3] == ["loss", "acc", "train"] and metrics("again") == metrics(longer)
    assert "val_acc" in cli("runs")[1] and "LightningModule" in cli("export", run.path)[2]
    frozen = train(*WITH_DATA, f"init={run.path}", "freeze=*.weight", "epochs=1")
    assert torch.equal(frozen.model.net[2].weight, run.model.net[2].weight)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("data.size=8 batch_size=500", 9),
        ("data=custom data._target_=own.rows model._target_=own.made", 6),
        ("data=custom data._target_=own.loaders batch_size=75", 6),
        ("data=custom data._target_=own.Data batch_size=45", 6),
        ("model._target_=own.Whole", 9),
    ],
)
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_its_data_may_be_trainkits_a_dataset_loaders_or_its_own(overrides, steps):
    run = assert_resumes(4, *LIT, *overrides.split())
    assert run.metrics["step"] == steps and run.metrics["train_loss"] < 2.3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optim=adam", "configure_optimizers makes its optimizers"),
        ("optim.lr=0.1", "'optim' is set (command line)"),
        ("schedule=cosine loss=mse", "'loss' is set"),
        ("ema=0.9", "EMAWeightAveraging"),
        ("monitor=val_los", "Did you mean 'val_loss'"),
        ("callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/loss}]", "mean 'val_loss'"),
        ("data.val_size=0.3", "'data.val_size' is trainkit's"),
        ("data.batch_size=5 batch_size=7", "makes its own batches"),
        ("model._target_=torch.nn.LazyLinear model.out_features=10", "only a LightningModule"),
        ("callbacks=[{_target_:pytorch_lightning.callbacks.LearningRateFinder}]", "lr-find"),
    ],
)
def test_what_it_would_ignore_is_a_mistake(overrides, words):
    assert words in refused(*WITH_DATA, *overrides.split())


def test_a_key_that_it_refers_to_is_not_ignored():
    assert train(*WITH_DATA, "optim.lr=0.2", "model.lr=${optim.lr}", "epochs=1").model.lr == 0.2


def test_the_other_name_of_lightning_works_in_the_users_files():
    write("library.py", "import torch\n\nclass Base(torch.nn.Module):\n    __module__ = 'lightning.pytorch.core'")
    assert "built on lightning.pytorch" in refused("model._target_=library.Base")
    expected, other = train(*WITH_DATA), OWN.replace("import pytorch_lightning as", "import lightning as")
    write("own.py", other.replace("from pytorch_lightning", "from lightning.pytorch"))
    stopper = "callbacks=[{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss}]"
    assert_identical(train(*WITH_DATA, stopper), expected)


def test_averaged_weights_are_the_ones_kept():
    run = assert_resumes(
        12, *WITH_DATA, "callbacks=[{_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.8}]"
    )
    assert held_out_loss(run.model.net) == pytest.approx(run.metrics["test_loss"])
    assert run.metrics["test_loss"] != train(*WITH_DATA).metrics["test_loss"]


def held_out_loss(net):
    x, y = runpy.run_path("own.py")["rows"]()[eval(Path("held-out").read_text().splitlines()[0])]
    return torch.nn.functional.cross_entropy(net(x), y).item()


def test_layers_from_setup_and_state_from_hooks_go_with_the_best_weights():
    job = *WITH_DATA, "model._target_=own.Late"
    run = train(*job)
    assert run.model.mark == run.metrics["best_epoch"] - 1 < 2
    assert run.evaluate()["test_loss"] == run.metrics["test_loss"] == pytest.approx(held_out_loss(run.model.net))
    assert trainkit.resume(run.path, "epochs=4", quiet=True).metrics["step"] == 36
    started = train(*job, f"init={run.path}", "seed=1", "clip_norm=1e-9")
    torch.testing.assert_close(weights(started), weights(run, "best"))


@pytest.mark.filterwarnings("ignore")
def test_a_stochastic_average_is_what_is_kept():
    swa = "callbacks=[{_target_:pytorch_lightning.callbacks.StochasticWeightAveraging,swa_lrs:0.01,swa_epoch_start:2}]"
    run, own = train(*WITH_DATA, "model._target_=own.Normed", swa), runpy.run_path("own.py")
    pl.seed_everything(0)
    module, callback = own["Normed"](), pl.callbacks.StochasticWeightAveraging(0.01, 2)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False, callbacks=callback)
    trainer.fit(module, own["Data"]())
    torch.testing.assert_close(run.model.state_dict(), module.state_dict())


def test_it_is_swept_and_trains_on_two_ranks():
    job = *WITH_DATA, "device=cpu", "monitor=val_acc"
    found = trainkit.sweep(*job, "model.lr=0,0.05", "sweep.workers=1", quiet=True)
    assert found.leaderboard[0]["val_acc"] > found.leaderboard[1]["val_acc"] and "test_acc" in found.best.metrics
    torch.testing.assert_close(weights(train(f"experiment={found.path}/best.yaml")), weights(found.best))
    run = train(*job, "device.count=2", "data.batch_size=15")
    assert run.metrics["step"] == 9 and "test_acc" in run.metrics
