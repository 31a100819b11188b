"""Kills runs at random moments until there have been 100 kills, and compares each with an unbroken run, bit for bit."""

import itertools
import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import harness
import torch
from harness import TRAINKIT, run

import trainkit
from trainkit.jobs import saving as run_folder

LAYERS = [
    "Conv2d,out_channels:6,kernel_size:5",
    "ReLU",
    "MaxPool2d,kernel_size:2",
    "BatchNorm2d",
    "Flatten",
    "Dropout",
    "Linear",
]
# Saving almost without pause, so that many kills land inside a write.
JOB = ["model=sequential", "model.layers=[" + ",".join(f"{{_target_:torch.nn.{layer}}}" for layer in LAYERS) + "]"]
JOB += [
    "data.augment=true",
    "accumulate=2",
    "batch_size=32",
    "epochs=100",
    "save_every=0.005",
    "device=cpu",
    "threads=1",
    "-q",
]


def outcome(folder: Path) -> tuple[dict, list]:
    metrics = json.loads((folder / "metrics.json").read_text())
    del metrics["train/samples_per_second"]
    states = (torch.load(folder / f"checkpoints/{name}.ckpt")["state_dict"] for name in ("last", "best"))
    return metrics, [tensor.numpy().tobytes() for state in states for tensor in state.values()]


def soak(wanted: int) -> None:
    run(*TRAINKIT, *JOB, "save_every=60", "out=whole")
    draws, kills, torn, lost = random.Random(0), 0, 0, 0
    for number in itertools.count(1):
        folder, status = Path(f"run{number}"), None
        while status != 0:
            marker = folder / "run.json"
            before = marker.stat().st_mtime_ns if marker.exists() else None
            process = subprocess.Popen([*TRAINKIT, *(["resume", folder, "-q"] if before else [*JOB, f"out={folder}"])])
            if kills < wanted:
                while process.poll() is None and (not marker.exists() or marker.stat().st_mtime_ns == before):
                    time.sleep(0.002)
                time.sleep(draws.uniform(0, 0.8))
                process.kill()
            status = process.wait()
            if status not in (0, -signal.SIGKILL):
                sys.exit(f"{folder} could not be resumed")
            kills += status != 0
            torn += any(folder.rglob("*.partial"))
        lost += outcome(folder) != outcome(Path("whole"))
        if kills >= wanted:
            break
    harness.table("Soak", ["kill -9", "inside a write", "runs", "lost or different"], [[kills, torn, number, lost]])
    if lost:
        sys.exit(1)


def cost_of_saving(path: str | None) -> None:
    seconds, original = [], run_folder.save
    run_folder.save = lambda *arguments: seconds.append(harness.timed(lambda: original(*arguments)))
    rows = []
    for name, job in {
        "the main job": [],
        "lenet_fashion": ["experiment=lenet_fashion", *harness.fashion(path), "epochs=40"],
    }.items():
        seconds.clear()
        finished = trainkit.train(*job, quiet=True)
        training = torch.load(finished.path / "checkpoints/last.ckpt")["progress"]["seconds"]
        rows.append([name, len(seconds), f"{sum(seconds):.3f}", f"{training:.1f}", f"{sum(seconds) / training:.2%}"])
    harness.table("Saving", ["", "saves", "seconds saving", "seconds training", "share"], rows)


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["kills", "saving"])
    parser.add_argument("--kills", type=int, default=100)
    given = parser.parse_args()
    with harness.scratch():
        if "kills" in given.only:
            soak(given.kills)
        if "saving" in given.only:
            cost_of_saving(given.fashion)
