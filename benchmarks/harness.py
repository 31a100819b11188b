"""What the benchmarks share: whole processes with their time and memory, interleaved, and a table of the results."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainkit.processes import usable_cores

HERE = Path(__file__).parent.absolute()
TRAINKIT = [sys.executable, "-m", "trainkit"]


@dataclass
class Done:
    seconds: float
    megabytes: float  # the peak of the largest process
    out: str

    @property
    def folder(self) -> Path:
        return Path(re.findall(r"(?m)^(?:run|sweep): (.*)$", self.out)[-1])

    @property
    def metrics(self) -> dict:
        return json.loads((self.folder / "metrics.json").read_text())


# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss} {os.waitstatus_to_exitcode(status)}", end="")
"""


def run(*command: object, expect: int = 0, **env: object) -> Done:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    environment |= {key: str(value) for key, value in env.items()}
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, *map(str, command)], capture_output=True, text=True, env=environment
    )
    out, _, last = done.stdout.rpartition("\n")
    seconds, peak, status = last.split()
    if int(status) != expect:
        sys.exit(f"{command} exited with {status}:\n{done.stderr[-3000:]}")
    return Done(float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10), out)


def interleave(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, list]:
    """Each takes a turn in each round, so that a machine that slows down slows them all."""
    results: dict[str, list] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results


def spread(values: Sequence[float], style: str = ",.2f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)


def parser(description: str | None, parts: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fashion", type=os.path.abspath, help="a folder with Fashion-MNIST; default: download it")
    parser.add_argument("--against", type=os.path.abspath, help="a checkout of another version, to compare with")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser


def fashion(path: str | None) -> list[str]:
    return ["data=fashion_mnist", f"data.path={path or 'null'}"]


@contextmanager
def scratch() -> Iterator[None]:
    """Works in a folder that is removed afterwards."""
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{cpu[1] if cpu else platform.processor()}, {usable_cores()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield
