"""Small data, small nets and real processes for the tests."""

import gzip
import json
import os
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainkit
from trainkit.config.compose import compose
from trainkit.config.usercode import UserCode
from trainkit.data.description import Description
from trainkit.data.seeds import derive
from trainkit.data.splits import Kept, Splitter
from trainkit.data.tables import table
from trainkit.data.targets import Purpose
from trainkit.engines.eager import Engine
from trainkit.engines.fast.compiled.engine import Compiled
from trainkit.errors import Interrupted
from trainkit.jobs import head
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import make_recipe
from trainkit.training.callbacks import Saver
from trainkit.training.together import Together

GPU = os.environ.get("GPU_CHECK_DEVICE", "gpu")  # cpu rehearses the tests that need one
REPO = Path(__file__).parent.parent
PROGRAM = [sys.executable, "-m", "trainkit"]
TINY = ("model=slnn", "data.size=8", "epochs=2")
# Dropout and batch norm: what makes a resume hard.
NOISY = (
    "model=sequential",
    "data.size=8",
    "model.layers=[{_target_:torch.nn.Flatten},{_target_:torch.nn.Linear,out_features:24},"
    "{_target_:torch.nn.BatchNorm1d},{_target_:torch.nn.ReLU},{_target_:torch.nn.Dropout,p:0.2},"
    "{_target_:torch.nn.Linear}]",
)


def train(*overrides, **options):
    return trainkit.train("device=cpu", *overrides, quiet=True, **options)


def build(config):
    return make_recipe(config, Options())


def plain_loop(overrides, loss, make_optimizer=None):
    """The loop that one would write by hand, on trainkit's first weights, batches, rates and random numbers.

    `loss(model, batch)` and `make_optimizer(model)` are the test's own.
    """
    config = compose(["device=cpu", *overrides])
    with UserCode(config).importable():
        recipe = build(config)
        model, batches = recipe.model, recipe.batches()
        optimizer = (
            make_optimizer(model) if make_optimizer else torch.optim.Adam(model.parameters(), config["optim"]["lr"])
        )
        total = recipe.most_steps or len(batches.steps) * recipe.epochs
        schedule = recipe.make_schedule(optimizer, total, len(batches.steps))
        steps = (step for epoch in range(recipe.epochs) for chunk in batches.epoch(epoch) for step in chunk.steps)
        for number, [batch] in zip(range(total), steps):
            torch.manual_seed(derive(recipe.seed, number, 0))
            optimizer.zero_grad()
            loss(model, batch.items).backward()
            if recipe.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            optimizer.step()
            schedule.step()
    return model.state_dict()


def assert_resumes(step, *overrides):
    """Returns the unbroken run."""
    whole = train(*overrides)
    stop_at(step, train, *overrides, "out=stopped")
    assert_identical(trainkit.resume("stopped", quiet=True), whole)
    return whole


def load_table(path="t.csv", target="churn", task=None, **options):
    """Also checks that a stored run would find the very same data in the file."""
    data = table(Splitter(), str(path), target, purpose=Purpose(task), **options)
    stored = Description.restored(json.loads(json.dumps(data.description.stored())))
    kept = Kept(stored, {name: split.rows.numpy() for name, split in data.splits.items()}, data.fingerprint, "")
    assert table(Splitter(kept=kept), str(path), target, **options).fingerprint == data.fingerprint
    return data


def refused(*overrides):
    """The message with which `overrides` are refused, before any run folder is made."""
    with pytest.raises(trainkit.Mistake) as caught:
        train(*overrides)
    assert not Path("outputs").exists()
    return str(caught.value)


def is_a_head(recipe):
    """Fine-tuning first trains one in a run of its own."""
    return recipe.epochs == head.EPOCHS and bool(recipe.data.description.media)


def stop_at(step, function, *arguments):
    """Calls train or resume, and asks it to stop when it reaches `step`, as a signal does."""
    original = Saver.is_due

    def stopping(self):
        self.stop.signal = 2 if self.state.progress.step == step and not is_a_head(self.state.recipe) else 0
        return original(self)

    def no_further(run):
        return lambda self, steps, most, at, pause: run(
            self, steps, min(most, max(step - at.step, 0) or most), at, pause
        )

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Saver, "is_due", stopping)
        for engine in (Engine, Compiled, Together):
            patch.setattr(engine, "run", no_further(engine.run))
        function(*arguments)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def weights(run, name="last"):
    return torch.load(Path(getattr(run, "path", run), "checkpoints", f"{name}.ckpt"), weights_only=True)["state_dict"]


def metrics(run):
    found = json.loads(Path(getattr(run, "path", run), "metrics.json").read_text())
    found.pop("train/samples_per_second", None)
    return found


def assert_identical(one, other):
    assert metrics(one) == metrics(other)
    for name in ("last", "best"):
        torch.testing.assert_close(weights(one, name), weights(other, name), rtol=0, atol=0)


def scalars(run, tag):
    events = EventAccumulator(str(getattr(run, "path", run)), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([*PROGRAM, *map(str, arguments)], **pipes | options)


def wait_for(condition, process=None, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def saved_step(run):
    return metrics(run)["step"] if Path(run, "metrics.json").exists() else -1


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_alive, processes)), seconds=10)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def bars(count, side=28, seed=0):
    """Images whose class is which of their rows is bright."""
    y = np.arange(count) % 10
    x = np.random.default_rng(seed).integers(0, 60, (count, side, side), dtype=np.uint8)
    x[np.arange(count), 2 + y * (side - 4) // 10] = 255
    return x, y


def write_mnist(folder, packed=True):
    Path(folder).mkdir(exist_ok=True)
    for stem, (x, y) in {"train": bars(200), "t10k": bars(50, seed=1)}.items():
        for name, array in {f"{stem}-images-idx3-ubyte": x, f"{stem}-labels-idx1-ubyte": y}.items():
            content = gzip.compress(idx_bytes(array)) if packed else idx_bytes(array)
            Path(folder, name + ".gz" * packed).write_bytes(content)
    return folder


def write_cifar(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate([*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]):
        x, y = bars(10, 32, seed)
        planes = np.stack([x, x // 2, x // 4], 1).reshape(10, -1)
        Path(folder, name).write_bytes(np.column_stack([y, planes]).astype(np.uint8).tobytes())
    return folder


COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


def write_photos(folder, classes=tuple(COLOURS), count=8, seed=0):
    random = np.random.default_rng(seed)
    for name in classes:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            noise = random.integers(-20, 20, (*random.integers(16, 24, 2), 3))
            pixels = (noise + COLOURS[name.lower()]).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.{'png' if index % 2 else 'JPG'}"), quality=95)
    return folder


def customers(count=300, seed=0):
    """A table with each kind of column. `churn` and `spend` follow from the others."""
    import pandas as pd

    random = np.random.default_rng(seed)
    age, plan = random.integers(18, 80, count), random.choice(["basic", "plus", "Größe"], count)
    rate = random.normal(50, 20, count).round(2)
    return pd.DataFrame(
        {
            "customer_id": [f"C{seed}{index:04d}" for index in range(count)],
            "age": age,
            "rate": rate,
            "plan": plan,
            "paper": random.choice(["yes", "no"], count),
            "joined": (np.datetime64("2021-01-01") + random.integers(0, 700, count)).astype(str),
            "spend": (5000 + 30 * rate + 800 * (plan == "plus") + random.normal(0, 50, count)).round(2),
            "churn": np.where(age + 25 * (plan == "basic") > 60, "Yes", "No"),
        }
    )


def tickets(count=300, seed=0):
    """Messages whose topic gives their `team`, their `tags`, and with `hours` their `cost`."""
    import pandas as pd

    random = np.random.default_rng(seed)
    topics, fillers = np.array(["invoice", "parcel", "password"]), ["my", "the", "a", "about", "please", "help", "with"]
    topic, late, hours = random.integers(0, 3, count), random.random(count) < 0.4, random.normal(5, 1, count).round(2)
    words = [
        [*random.choice(fillers, 4), *[name] * 3, *["late"] * int(more)] for name, more in zip(topics[topic], late)
    ]
    return pd.DataFrame(
        {
            "message": [" ".join(random.permutation(each)) for each in words],
            "hours": hours,
            "team": np.array(["billing", "delivery", "access"])[topic],
            "tags": [name + ";late" * int(more) for name, more in zip(topics[topic], late)],
            "cost": 100 + 30 * topic + 10 * hours,
        }
    )
