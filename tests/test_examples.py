"""The examples, at a small size, against the loops that they stand for."""

import runpy
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from helpers import REPO, assert_resumes, plain_loop, weights

SMALL = {
    "autoencoder": "epochs=2 batch_size=200",
    "vae": "epochs=2 batch_size=200 compute_loss.beta=4",
    "unet": "epochs=2 data.count=60 data.side=16",
    "two_inputs": "epochs=2 data.count=200",
    "transformer": "data.path=text.txt vars.context=8 model.layers=1 model.width=16 trainer.max_steps=12 "
    "trainer.val_check_interval=4",
    "gan": "epochs=2 data.batch_size=300",
}


def vae_loss(model, batch):
    return runpy.run_path("vae.py")["compute_loss"](model, batch, beta=4)["loss"]


LOSSES = {
    "autoencoder": lambda model, batch: F.mse_loss(model(batch[0]), batch[0]),
    "vae": vae_loss,
    "unet": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    "two_inputs": lambda model, batch: F.cross_entropy(model(*batch[0]), batch[1]),
    "transformer": lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
}


def adamw(model):
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == decays]} for decays in (True, False)]
    groups[1]["weight_decay"] = 0
    return torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), weight_decay=0.1)


@pytest.fixture(autouse=True)
def examples():
    shutil.copytree(REPO / "examples", ".", dirs_exist_ok=True)
    Path("text.txt").write_text("to be, or not to be: that is the question. " * 12)


def test_every_example_is_tested():
    assert {path.stem for path in Path().glob("*.py")} == {p.stem for p in Path("experiments").iterdir()} == set(SMALL)


@pytest.mark.draws
@pytest.mark.parametrize("name", LOSSES)
def test_it_ends_with_a_plain_loops_weights_and_resumes_bit_for_bit(name):
    job = f"experiment={name}", *SMALL[name].split(), "precision=64"
    run = assert_resumes(5, *job)
    expected = plain_loop(job, LOSSES[name], adamw if name == "transformer" else None)
    torch.testing.assert_close(weights(run), expected)
    split = "val" if name == "transformer" else "test"
    assert run.evaluate()[f"{split}/loss"] == run.metrics[f"{split}/loss"]


@pytest.mark.draws
@pytest.mark.filterwarnings("ignore")
def test_the_gan_matches_stock_lightning_and_resumes_bit_for_bit(monkeypatch):
    run = assert_resumes(7, "experiment=gan", *SMALL["gan"].split(), "seed=3")
    gan = runpy.run_path("gan.py")
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    pl.seed_everything(3)
    module = gan["GAN"]()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(module, gan["Digits"](300))
    torch.testing.assert_close(weights(run), module.state_dict(), rtol=0, atol=0)
    assert run.metrics["train/critic_loss"] == trainer.callback_metrics["train/critic_loss"].item()
    loaded = gan["GAN"].load_from_checkpoint(run.path / "checkpoints/best.ckpt")
    torch.testing.assert_close(loaded.state_dict(), run.model.state_dict())
