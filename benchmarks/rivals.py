"""The loops that trainkit is measured against: `rivals.py NAME WORK_FILE`. speed.py writes the file and runs this.

Each trains the same first weights on the same rows with Adam. None validates, and only Lightning logs or saves.
"""

import copy
import json
import sys
import time

import torch
import torch.nn.functional as F
from nets import TunedLeNet
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    """Images are scaled one by one, as a torchvision transform does."""

    def __init__(self, work):
        self.x, self.y, self.scaling = work["raw"], work["y"], work["scaling"]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return scaled(self.x[row], self.scaling), self.y[row]


def scaled(x, scaling):
    return (x.float() - scaling[0]) / scaling[1] if scaling else x


def loss_of(work):
    return F.cross_entropy if work["y"].ndim == 1 else lambda out, y: F.mse_loss(out, y, reduction=work["reduction"])


def loop(work, model, batches, **options):
    optimizer, loss = torch.optim.Adam(model.to(work["device"]).parameters(), work["lr"], **options), loss_of(work)
    start = time.perf_counter()
    for _ in range(work["epochs"]):
        for x, y in batches():
            optimizer.zero_grad()
            value = loss(model(x), y)
            value.backward()
            optimizer.step()
    value.item()  # waits for a GPU
    return time.perf_counter() - start, model


def tutorial(work):
    loader = DataLoader(Rows(work), work["batch"], shuffle=True)
    return loop(work, work["model"], lambda: ((x.to(work["device"]), y.to(work["device"])) for x, y in loader))


def in_memory(work):
    x, y = scaled(work["raw"], work["scaling"]).to(work["device"]), work["y"].to(work["device"])
    if len(y) <= work["batch"]:
        return lambda: [(x, y)]
    return lambda: (
        (x.index_select(0, rows), y[rows]) for rows in torch.randperm(len(y), device=x.device).split(work["batch"])
    )


def plain(work):
    return loop(work, work["model"], in_memory(work))


def tuned(work):
    model = work["model"]
    if type(model).__name__ == "LeNet":
        model = TunedLeNet()
        model.load_state_dict(work["model"].state_dict())
    return loop(work, model.to(memory_format=torch.channels_last), in_memory(work), fused=True)


def compiled(work):
    """Forward and backward under torch.compile's CUDA graphs, with fused Adam. Compiling is left out of the time."""
    model, loss, batches = work["model"].to(work["device"]), loss_of(work), in_memory(work)
    first = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), work["lr"], fused=True)
    forward = torch.compile(lambda x, y: loss(model(x), y), mode="reduce-overhead", dynamic=False)

    def train(batches):
        for x, y in batches:
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            value = forward(x, y)
            value.backward()
            optimizer.step()
        value.item()

    train([*{len(y): (x, y) for x, y in batches()}.values()] * 4)  # each shape is compiled, warmed up and recorded
    model.load_state_dict(first)
    optimizer.state.clear()
    start = time.perf_counter()
    train(batch for _ in range(work["epochs"]) for batch in batches())
    return time.perf_counter() - start, model


def lightning(work):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.loss = work["model"], loss_of(work)

        def training_step(self, batch, index):
            loss = self.loss(self.model(batch[0]), batch[1])
            self.log("train/loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), work["lr"])

        def on_train_start(self):
            self.start = time.perf_counter()

        def on_train_end(self):
            self.seconds = time.perf_counter() - self.start

    module = Module()
    trainer = pl.Trainer(max_epochs=work["epochs"], accelerator=work["device"], devices=1)
    trainer.fit(module, DataLoader(Rows(work), work["batch"], shuffle=True))
    return module.seconds, module.model


@torch.no_grad()
def score(work, model):
    """Accuracy, or else the loss."""
    if isinstance(model, torch.nn.Module):
        model.cpu().eval()
    output, y = torch.cat([model(x) for x in scaled(work["test_raw"], work["scaling"]).split(500)]), work["test_y"]
    return float((output.argmax(1) == y).float().mean() if y.ndim == 1 else loss_of(work)(output, y))


if __name__ == "__main__":
    work = torch.load(sys.argv[2], weights_only=False)
    for rate in map(float, sys.argv[3:]) if sys.argv[3:] else [work["lr"]]:  # several make a loop over trials
        trial = work | {"lr": rate, "model": copy.deepcopy(work["model"])}
        seconds, model = globals()[sys.argv[1]](trial)
        print("\n" + json.dumps({"rate": len(work["y"]) * work["epochs"] / seconds, "score": score(work, model)}))
