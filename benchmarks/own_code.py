"""A compute_loss against a plain loop with a DataLoader, and a user's module against stock Lightning."""

import contextlib
import io
import logging
import os
import shutil
import sys
import time
import warnings

import harness
import pytorch_lightning as pl
import torch
from harness import HERE
from torch.utils.data import DataLoader

import trainkit

# For each: the model, the Dataset and the loss, by their names; a collate function; the batch and the epochs.
LOSSES = {
    "VAE, TensorDataset": ("vae.VAE", "vae.digits", "ported.vae_loss", None, 64, 30),
    "VAE, a Dataset in Python": ("vae.VAE", "ported.Digits", "ported.vae_loss", None, 64, 30),
    "GRU, padded by a collate function": (
        "ported.Tagger",
        "ported.sentences",
        "ported.token_loss",
        "ported.pad",
        32,
        3,
    ),
    "Transformer": ("ported.transformer", "ported.windows", "ported.token_loss", None, 12, 1),
}
MODULES = {"GAN": ("gan.GAN", 20), "A classifier with self.log": ("ported.Classifier", 30)}


def named(name: str):
    module, _, attribute = name.partition(".")
    return getattr(__import__(module), attribute)


def ours(*overrides: str) -> float:
    return trainkit.train(*overrides, "data=custom", "device=cpu", quiet=True).metrics["train/samples_per_second"]


def with_loss(model: str, data: str, loss: str, collate: str | None, batch: int, epochs: int) -> dict:
    def plain(threads: int) -> float:
        torch.set_num_threads(threads)
        net, dataset, compute = named(model)(), named(data)(), named(loss)
        loader = DataLoader(dataset, batch, shuffle=True, collate_fn=collate and named(collate))
        optimizer, start = torch.optim.Adam(net.parameters(), 1e-3), time.perf_counter()
        for _ in range(epochs):
            for items in loader:
                optimizer.zero_grad()
                compute(net, items)["loss"].backward()
                optimizer.step()
        return epochs * len(dataset) / (time.perf_counter() - start)

    job = [f"model._target_={model}", f"data._target_={data}", f"compute_loss._target_={loss}", "optim.lr=0.001"]
    job += [f"data.collate={collate or 'null'}", f"batch_size={batch}", f"epochs={epochs}", "schedule=constant"]
    return {"trainkit": lambda: ours(*job), "rival": plain}


def with_module(model: str, epochs: int) -> dict:
    class Clock(pl.Callback):
        def on_train_start(self, *_):
            self.start = time.perf_counter()

        def on_train_end(self, *_):
            self.seconds = time.perf_counter() - self.start

    def stock(threads: int) -> float:
        torch.set_num_threads(threads)
        clock, quiet = Clock(), {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, limit_val_batches=0, callbacks=[clock], **quiet)
        with contextlib.redirect_stderr(io.StringIO()):
            trainer.fit(named(model)(), named("gan.Digits")())
        return epochs * 1500 / clock.seconds

    job = f"model._target_={model}", "data._target_=gan.Digits", f"epochs={epochs}", "trainer.limit_val_batches=0"
    return {"trainkit": lambda: ours(*job), "rival": stock}


def compare(name: str, contenders: dict, rounds: int) -> list[str]:
    cores = torch.get_num_threads()
    best = max({1, cores}, key=contenders["rival"])

    def rival() -> float:
        try:
            return contenders["rival"](best)
        finally:
            torch.set_num_threads(cores)

    torch.set_num_threads(cores)
    found = harness.interleave({"trainkit": contenders["trainkit"], "rival": rival}, rounds)
    ratios = [mine / theirs for mine, theirs in zip(*found.values())]
    return [name, harness.spread(found["trainkit"], ",.0f"), harness.spread(ratios)]


def main() -> None:
    rounds = harness.parser(__doc__).parse_args().rounds
    warnings.simplefilter("ignore")
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with harness.scratch():
        for file in [HERE / "ported.py", *(HERE.parent / "examples").glob("*.py")]:
            shutil.copy(file, os.curdir)
        sys.path.insert(0, os.getcwd())
        rows = [compare(name, with_loss(*work), rounds) for name, work in LOSSES.items()]
        harness.table("compute_loss", ["", "samples/s", "× a plain loop"], rows)
        rows = [compare(name, with_module(*work), rounds) for name, work in MODULES.items()]
        harness.table("A LightningModule", ["", "samples/s", "× stock Lightning"], rows)


if __name__ == "__main__":
    main()
