"""`make gpu-check`: the GPU tests, then trainkit's speed beside two loops, within eight minutes."""

import argparse
import copy
import importlib.util
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

SECONDS, FOR_THE_TESTS = 460, 170
ROUNDS = 3
HERE = Path(__file__).parent.absolute()
# Each model's settings, its training rows and epochs on a GPU, and its target against the plain loop.
WORK = {
    "LeNet": (["data=arrays", "data.path=images.npz", "model=lenet"], 32_000, 8, 4),
    "SLNN": (["data=arrays", "data.path=vectors.npz", "model=slnn"], 32_000, 10, 4),
    "The table model": (["data=table", "data.path=table.csv", "data.target=label", "folds=1"], 32_000, 8, 1),
    "resnet": (["data=arrays", "data.path=images.npz", "model=resnet"], 32_000, 2, 1),
}
REHEARSAL = 50  # a CPU gets this many times fewer rows
METHOD = """
Float32, batch 64 and Adam, on made-up data that is on the device. Contenders take turns; each figure is the median of
the rounds, with the range. trainkit logs, validates and saves, and its time includes capturing its graphs. The loop
under `torch.compile(mode="reduce-overhead")` has fused Adam, and its compiling is left out. Both loops keep torch's
default of TF32 convolutions. The score is test accuracy, but for SLNN the test loss."""
REHEARSED = """
A rehearsal shows that the check runs, and no more: with a fiftieth of the rows, trainkit's time is mostly start-up."""


def within(seconds: float, *command: object, **options: object) -> str:
    """Runs a command, and returns the end of what it printed if it failed or was too slow. No process of it is left."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, start_new_session=True, **options)
        try:
            trouble = process.wait(max(seconds, 0)) and f"exited with status {process.returncode}"
        except subprocess.TimeoutExpired:
            trouble = f"was stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return f"{trouble}:\n\n```text\n{log.read()[-6000:].strip()}\n```\n" if trouble else ""


def tests(device: str, scratch: Path) -> tuple[list[str], bool]:
    results = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-v", "--tb=short", "-p", "no:cacheprovider"]
    env = os.environ | {"GPU_CHECK_DEVICE": device}
    # Under xdist, a test that crashes its process is reported, and the others go on in a new one.
    command += ["-n1"] * bool(importlib.util.find_spec("xdist"))
    trouble = within(FOR_THE_TESTS, *command, f"--junitxml={results}", cwd=HERE.parent, env=env)
    lines, details, counts = ["| Test | Result |", "|---|---|"], [], Counter()
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        found = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        verdict = (
            "passed"
            if found is None
            else f"skipped: {found.get('message')}"
            if found.tag == "skipped"
            else "**failed**"
        )
        lines.append(f"| {case.get('name')} | {verdict} |")
        counts[verdict.strip("*").partition(":")[0]] += 1
        details += [f"\n### {case.get('name')}\n\n```text\n{found.text}\n```"] if "failed" in verdict else []
    total = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return [f"{total}\n", *lines, *(details or [f"\npytest {trouble}"] * bool(trouble))], not trouble


def measure(name: str, device: str) -> None:
    """In a process of its own. Each figure is written at once, so that a rival that hangs costs only its own."""
    import numpy as np
    import rivals
    import samples
    import speed
    import torch

    import trainkit

    overrides, rows, epochs, _ = WORK[name]
    rows, random = rows * 5 // 4 // (REHEARSAL if device == "cpu" else 1), np.random.default_rng(0)
    x, y = random.normal(size=(rows, 64)).astype(np.float32), np.arange(rows) % 10
    np.savez("vectors.npz", x=x, y=np.sin(x[:, ::-1]))
    images = random.integers(0, 200, (rows, 1, 32, 32), np.uint8)
    images[np.arange(rows), 0, 3 * y] += 55
    np.savez("images.npz", x=images, y=y)
    samples.write_table("table.csv", rows, numbers=10, categories=4)
    overrides = [*overrides, *speed.SAME, f"epochs={epochs}"]
    speed.write_work(overrides, "cuda" if device == "gpu" else "cpu")
    work = torch.load("work.pt", weights_only=False)

    def ours() -> dict:
        run = trainkit.train(*overrides, f"device={device}", quiet=True)
        notes = [line[21:] for line in (run.path / "train.log").read_text().splitlines() if "without a CUDA" in line]
        score = run.metrics.get("test/accuracy", run.metrics["test/loss"])
        return {"rate": run.metrics["train/samples_per_second"], "score": score, "notes": notes}

    def theirs(loop, model) -> dict:
        seconds, model = loop(work | {"model": model})
        return {"rate": len(work["y"]) * epochs / seconds, "score": rivals.score(work, copy.deepcopy(model))}

    for_compiling = copy.deepcopy(work["model"])  # one object throughout, so that it is compiled once
    contenders = {
        "trainkit": ours,
        "plain": lambda: theirs(rivals.plain, copy.deepcopy(work["model"])),
        "compiled": lambda: (
            for_compiling.load_state_dict(work["model"].state_dict()) and theirs(rivals.compiled, for_compiling)
        ),
    }
    for names in (["trainkit", "plain"], list(contenders)):  # the second time through may not end in time
        for _ in range(ROUNDS):
            found = {contender: contenders[contender]() for contender in names}
            with open("rounds.jsonl", "a") as file:
                file.write(json.dumps(found) + "\n")


def timings(device: str, scratch: Path, deadline: float) -> tuple[list[str], bool]:
    def ratio(rounds: list[dict], rival: str) -> list[float]:
        return [each["trainkit"]["rate"] / each[rival]["rate"] for each in rounds if rival in each]

    def spread(values: list[float], style: str) -> str:
        return (
            f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})" if values else "none"
        )

    lines = [
        "| | Samples/s | × plain loop | Target, × plain | × torch.compile | Score: ours, plain | Rounds |",
        "|---|---|---|---|---|---|---|",
    ]
    notes, whole = [], True
    for index, (name, (*_, target)) in enumerate(WORK.items()):
        print(f"  {name}", file=sys.stderr, flush=True)
        (folder := scratch / str(index)).mkdir()
        share = (deadline - time.monotonic()) / (len(WORK) - index)
        trouble = within(share, sys.executable, __file__, "--device", device, "--measure", name, cwd=folder)
        file = folder / "rounds.jsonl"
        rounds = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
        notes += [f"\n{name} {trouble}"] * bool(trouble)
        if not rounds:
            lines.append(f"| {name} | failed | | {target} | | | |")
            whole = False
            continue
        met = "met" if statistics.median(ratio(rounds, "plain")) >= target else "**missed**"
        cells = [
            spread([each["trainkit"]["rate"] for each in rounds], ",.0f"),
            spread(ratio(rounds, "plain"), ".2f"),
            f"{target}: {met}" if device == "gpu" else "none on a CPU",
            spread(ratio(rounds, "compiled"), ".2f"),
            ", ".join(f"{rounds[0][each]['score']:.3g}" for each in ("trainkit", "plain")),
            str(len(rounds)),
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
        notes += [f"\n{name}: {note}" for note in rounds[0]["trainkit"]["notes"]]
    return [*lines, METHOD if device == "gpu" else REHEARSED, *notes], whole


def main() -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu is a rehearsal")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check"), help="the folder for report.md")
    parser.add_argument("--measure", choices=WORK, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        return measure(given.measure, given.device) or 0

    import torch

    import trainkit
    from trainkit import devices
    from trainkit.processes import usable_cores

    if reason := devices.lacks(given.device, "32"):
        sys.exit(f"no GPU can be used: {reason}. DEVICE=cpu rehearses the check.")
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * (given.device == "gpu"))]
    report, passed = given.out / "report.md", True
    report.parent.mkdir(parents=True, exist_ok=True)
    title = ", ".join(cards) or "the CPU: a rehearsal, which says nothing of a GPU"
    versions = (
        f"trainkit {trainkit.__version__}, torch {torch.__version__}, Lightning {version('pytorch-lightning')}, "
        f"Python {platform.python_version()}; {platform.platform()}, {usable_cores()} cores, "
        f"{torch.get_num_threads()} threads; {time.strftime('%Y-%m-%d')}"
    )
    report.write_text(f"# trainkit on {title}\n\n{versions}\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "Tests": lambda: tests(given.device, Path(scratch)),
            "Speed": lambda: timings(given.device, Path(scratch), deadline),
        }
        for heading, part in parts.items():
            print(f"{heading.lower()}...", file=sys.stderr, flush=True)
            lines, sound = part()
            passed &= sound
            with report.open("a", encoding="utf-8") as file:
                print(f"\n## {heading}\n", *lines, sep="\n", file=file)
    with report.open("a", encoding="utf-8") as file:
        seconds = time.monotonic() - deadline + SECONDS
        print(f"\n**The check {'passed' if passed else 'failed'}**, in {seconds:.0f} s.", file=file)
    print(report.read_text(encoding="utf-8"), f"report: {report}", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
