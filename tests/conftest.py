import gc
import os
import sys

# Before torch is imported: tests run side by side, and spinning threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import forking
import pytest
import torch
from helpers import GPU
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_user_folders(tmp_path_factory):
    os.environ["TRAINKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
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
    """They are half of a small run's time."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(
            "trainkit.training.pictures.draw", lambda state, folder, board: (folder / "curves.png").touch()
        )


@pytest.fixture(autouse=True)
def quick_processes(request, monkeypatch):
    """Imports would be a third of the suite's time. CUDA does not survive a fork, and nor does much of macOS."""
    if sys.platform == "linux" and not torch.cuda.is_available() and not request.node.get_closest_marker("spawns"):
        monkeypatch.setattr("subprocess.Popen", forking.Popen)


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
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and GPU == "gpu":
        pytest.skip("needs a CUDA GPU")
