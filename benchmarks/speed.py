"""Training speed: trainkit, with logging and checkpoints on, against the loops that people write."""

import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import harness
import jax_loop
import numpy as np
import samples
import torch
import torch.nn.functional as F
from harness import HERE, TRAINKIT, run

from trainkit.config.compose import compose
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import make_recipe
from trainkit.processes import usable_cores

EVERY_RIVAL = ["tuned", "plain", "tutorial", "lightning"]
SAME = ["optim.lr=0.001", "schedule=constant", "batch_size=64"]
ONE_TABLE_MODEL = ["folds=1", "model.dropout=0"]  # as the rivals train it


def sequential(*convs: tuple[int, int, int], head: tuple[int, ...] = ()) -> list[str]:
    """Blocks of (channels, kernel, padding), then linear layers."""
    layers = []
    for channels, kernel, padding in convs:
        layers += [
            f"Conv2d,out_channels:{channels},kernel_size:{kernel},padding:{padding}",
            "ReLU",
            "MaxPool2d,kernel_size:2",
        ]
    layers += ["Flatten", *(layer for width in head for layer in (f"Linear,out_features:{width}", "ReLU")), "Linear"]
    return in_yaml(layers)


def dense(width: int, *after: str) -> list[str]:
    return in_yaml(["Flatten", *[f"Linear,out_features:{width}", *after] * 2, "Linear"])


def in_yaml(layers: list[str]) -> list[str]:
    return ["model=sequential", "model.layers=[" + ",".join(f"{{_target_:torch.nn.{layer}}}" for layer in layers) + "]"]


def workloads(fashion: list[str]) -> dict[str, tuple[list[str], list[str], dict[str, list[str]]]]:
    """For each: trainkit's overrides, its rivals, and other ways to run trainkit on it."""
    images, slow = [*fashion, *SAME], {"fast=false": ["fast=false"]}
    points = ["data=arrays", "data.path=points.npz", "model=mlp", *SAME[:2]]
    own = {"own class": ["model=custom", "model._target_=nets.TutorialLeNet"]}
    own["sequential"] = sequential((6, 5, 0), (16, 5, 0), head=(120, 84))
    return {
        "lenet": ([*images, "epochs=2"], EVERY_RIVAL, own),
        "narrow": ([*images, "epochs=1", *sequential((7, 3, 1), (13, 3, 1), head=(50,))], [], slow),
        "deeper": ([*images, "epochs=1", *sequential((10, 3, 1), (20, 3, 1), (30, 3, 0))], [], slow),
        "slnn": (
            ["data=arrays", "data.path=vectors.npz", "model=slnn", *SAME, "epochs=30"],
            ["jax", *EVERY_RIVAL],
            {},
        ),
        "table": (
            ["data=table", "data.path=table.csv", "data.target=label", *ONE_TABLE_MODEL, *SAME, "epochs=20"],
            ["jax", *EVERY_RIVAL],
            {},
        ),
        "curve": (["experiment=slnn_curve"], ["plain", "lightning"], {}),
        "mlp": ([*images, "model=mlp", "epochs=4"], ["jax", "tuned", "plain"], {}),
        "resnet": ([*SAME, "model=resnet", "epochs=5"], ["tuned", "plain"], {}),
        # Runs that the compiled engine cannot take.
        "callback": ([*images, "epochs=1", "callbacks=[{_target_:pytorch_lightning.Callback}]"], ["tuned"], {}),
        "batch-norm": ([*images, "epochs=2", *dense(200, "BatchNorm1d", "ReLU")], ["tuned"], {}),
        "gelu": ([*images, "epochs=2", *dense(300, "GELU")], ["tuned"], {}),
        "wide": ([*images, "epochs=1", "data.val_size=0.7", *dense(1500, "ReLU")], ["tuned"], {}),
        "busy": ([*images, "epochs=3"], [], {"threads=1": ["threads=1"]}),
    } | {
        f"dense-{width}-{batch}": (
            [*points, f"model.hidden=[{width},{width}]", f"batch_size={batch}", f"epochs={epochs}"],
            ["jax"],
            {},
        )
        for width, epochs, batches in [(8, 50, (16, 1024)), (100, 10, (100,)), (512, 2, (16, 1024))]
        for batch in batches
    }


def write_work(overrides: list[str], device: str = "cpu") -> None:
    """trainkit's own first weights and rows, for the rivals."""
    config = compose([*overrides, "device=cpu"])
    recipe = make_recipe(config, Options())
    description = recipe.data.description
    work = {"model": recipe.model, "epochs": recipe.epochs, "batch": recipe.batch_size, "lr": config["optim"]["lr"]}
    work |= {"reduction": config["loss"]["reduction"], "device": device, "scaling": None}
    for prefix, split in (("", recipe.data.splits["train"]), ("test_", list(recipe.data.splits.values())[-1])):
        raw = split.x[split.rows]
        x, work[prefix + "y"] = recipe.task.prepare(raw, split.targets)
        work[prefix + "raw"] = F.pad(raw, [description.inputs.pad] * 4) if description.inputs.IS_IMAGE else x
    if description.inputs.IS_IMAGE:
        work["scaling"] = description.inputs.center[0], description.inputs.scale[0]
    torch.save(work, "work.pt")


def ours(overrides: list[str], **env: str) -> dict:
    done = run(*TRAINKIT, *overrides, **env)
    metrics = done.metrics
    score = metrics.get("test/accuracy", metrics.get("test/loss", metrics["train/loss"]))
    return {"rate": metrics["train/samples_per_second"], "score": score, "done": done}


def rival(name: str, threads: int, variant: str = "") -> dict:
    script = ["jax_loop.py", "work.pt", variant] if name == "jax" else ["rivals.py", name, "work.pt"]
    done = run(sys.executable, HERE / script[0], *script[1:], OMP_NUM_THREADS=threads)
    return json.loads(done.out.strip().splitlines()[-1]) | {"done": done}


def best_way(name: str, device: str = "cpu") -> tuple[int, str]:
    """Every rival gets its best number of threads, and JAX its best flags, found in a round of their own."""
    counts = {1} if device == "gpu" else {1, min(4, usable_cores()), usable_cores()}
    ways = [(count, variant) for count in counts for variant in (jax_loop.VARIANTS if name == "jax" else [""])]
    return max(ways, key=lambda way: rival(name, *way)["rate"]) if ways[1:] else ways[0]


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def compare(name: str, overrides: list[str], rivals: list[str], others: dict[str, list[str]], given) -> None:
    write_work(overrides, "cuda" if given.device == "gpu" else "cpu")
    overrides = [*overrides, f"device={given.device}"]
    contenders = {"trainkit": functools.partial(ours, overrides)}
    contenders |= {f"trainkit, {label}": functools.partial(ours, overrides + more) for label, more in others.items()}
    if given.against:
        contenders["the other version"] = functools.partial(ours, overrides, PYTHONPATH=given.against)
    has_jax = given.device == "cpu" and importlib.util.find_spec("jax")
    for opponent in rivals:
        if (opponent != "jax" or has_jax) and (given.rivals is None or opponent in given.rivals):
            threads, variant = best_way(opponent, given.device)
            label = ", ".join(filter(None, [opponent, variant, f"{threads} thread{'s' * (threads > 1)}"]))
            contenders[label] = functools.partial(rival, opponent, threads, variant)
    results, rows = harness.interleave(contenders, given.rounds), []
    for label, found in results.items():
        ratios = [mine["rate"] / theirs["rate"] for mine, theirs in zip(results["trainkit"], found)]
        rows.append([
            label,
            harness.spread([result["rate"] for result in found], ",.0f"),
            harness.spread(ratios) if label != "trainkit" else "",
            f"{statistics.median(result['score'] for result in found):.3g}",
            f"{max(result['done'].megabytes for result in found):.0f}",
            f"{statistics.median(result['done'].seconds for result in found):.1f}",
        ])  # fmt: skip
    harness.table(name, ["", "samples/s", "trainkit is × faster", "accuracy or loss", "peak MB", "process s"], rows)


def main() -> None:
    parser = harness.parser(__doc__, list(workloads([])))
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--rivals", nargs="*", help="only these")
    given = parser.parse_args()
    with harness.scratch():
        if given.device == "gpu":
            print(torch.cuda.get_device_name())
        shutil.copy(HERE / "nets.py", os.curdir)
        samples.write_table("table.csv", 40_000, numbers=10, categories=4)
        x = np.random.default_rng(0).normal(size=(60_000, 64)).astype(np.float32)
        np.savez("vectors.npz", x=x, y=np.sin(x[:, ::-1]))
        np.savez("points.npz", x=x[:, :40], y=(x[:, :7] * x[:, 7:14]).argmax(1))
        for name in given.only:
            with busy_core() if name == "busy" else nullcontext():
                compare(name, *workloads(harness.fashion(given.fashion))[name], given)


if __name__ == "__main__":
    main()
