"""With several workers, pytest imports this file before it starts them. So it leaves torch to the fixtures."""

import gc
import os
import sys
from pathlib import Path

# Before torch is imported: tests run side by side, and spinning threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import forking
import pytest
from hypothesis import HealthCheck, settings

from trainkit.config.compose import Composer
from trainkit.config.sources import HOME, ROOT_CONFIG

gc.set_threshold(50_000)
settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_user_folders(tmp_path_factory):
    os.environ["TRAINKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Workers share their machine code, as a user's processes do.
    shared = (
        tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else tmp_path_factory.mktemp("all")
    )
    (shared / "kernels").mkdir(exist_ok=True)
    Path(os.environ["TRAINKIT_CACHE"], "kernels").symlink_to(shared / "kernels")
    os.environ["TRAINKIT_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each full collection would otherwise visit the million objects that the libraries have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """They are half of a small run's time. A user's model keeps its graph, whose drawing must leave no trace on it."""
    from trainkit.training.board import Board

    def own_graph_only(board, model, x, draw=Board.log_model):
        known = all(type(part).__module__.startswith(("torch.", "trainkit.")) for part in model.modules())
        return None if known else draw(board, model, x)

    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(
            "trainkit.training.pictures.draw", lambda state, folder, board: (folder / "curves.png").touch()
        )
        monkeypatch.setattr(Board, "log_model", own_graph_only)


@pytest.fixture(autouse=True)
def quick_processes(request, monkeypatch):
    """Imports would be a third of the suite's time. CUDA does not survive a fork, and nor does much of macOS."""
    import torch

    if sys.platform == "linux" and not torch.cuda.is_available() and not request.node.get_closest_marker("spawns"):
        monkeypatch.setattr("subprocess.Popen", forking.Popen)


@pytest.fixture(autouse=True)
def shipped_groups_once(monkeypatch, composed={}):  # noqa: B006
    """Hydra takes half of a small run's time. With trainkit's own files alone, its answers are always the same."""

    def once(original):
        def method(self, loader, selections, *files):
            own = [each for each in (*self.configs, *self.experiments) if each.is_dir() and each.parent != HOME]
            plain = loader is self.loader and self.name == ROOT_CONFIG and "hydra" not in "".join(selections)
            if own or self.repeated or not plain:
                return original(self, loader, selections, *files)
            if (key := (original, *selections)) not in composed:
                composed[key] = original(self, loader, selections, *files)
            return composed[key]

        return method

    for name in ("_groups", "_files"):
        monkeypatch.setattr(Composer, name, once(getattr(Composer, name)))


@pytest.fixture(autouse=True)
def two_members(request, monkeypatch):
    """A small table affords eight, and each is built, proved and exported."""
    from trainkit.data.folds import AFFORDED

    if request.path.name != "test_folds.py":
        monkeypatch.setitem(AFFORDED, 5_000, 2)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell."""
    monkeypatch.setattr("os.fsync", lambda file: None)


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    import backbones

    return backbones.build(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def slow_rows(monkeypatch):
    """Has any Dataset count as worth its workers."""
    monkeypatch.setattr("trainkit.data.loading.WORTH_A_PROCESS", 0)
    monkeypatch.setattr("trainkit.data.loading.TIMED", 1)
    monkeypatch.setattr("trainkit.data.loading.FEWEST_ROWS_FOR_WORKERS", 50)


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and gives its status, standard output and standard error."""
    from trainkit.cli import run

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return call


def pytest_runtest_setup(item):
    import torch
    from helpers import GPU

    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and GPU == "gpu":
        pytest.skip("needs a CUDA GPU")
