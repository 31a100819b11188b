"""Several real processes, on loopback."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    NOISY,
    TINY,
    assert_all_end,
    assert_identical,
    metrics,
    saved_step,
    start,
    train,
    wait_for,
    weights,
    write,
)

import trainkit

# 1,437 rows leave a last batch of one, and the 180 validation rows do not divide by the batch.
EXACT = (*TINY, "device=cpu", "precision=64", "batch_size=359", "accumulate=2", "data.augment=true", "clip_norm=1")
EXACT += ("loss.weight=[9,1,1,1,1,1,0,1,1,3]",)


def assert_as_one_process(run):
    alone = train(*EXACT)
    torch.testing.assert_close(weights(run), weights(alone))
    assert metrics(run) == pytest.approx(metrics(alone))


@pytest.mark.spawns
def test_two_processes_give_the_weights_and_scores_of_one():
    run = train(*EXACT, "device.count=2")
    assert len(list(Path("outputs").iterdir())) == len(list(run.path.glob("events.*"))) == 1
    assert_as_one_process(run)


@pytest.mark.spawns
def test_ranks_may_have_loader_processes_and_the_error_of_one_is_recorded(monkeypatch):
    monkeypatch.setattr("trainkit.jobs.ranks.GRACE", 1)
    write(
        "own.py",
        """
        import time, torch

        class Slow(list):
            def __getitem__(self, row):
                time.sleep(1e-4)
                return super().__getitem__(row)

        def rows():
            return Slow((torch.randn(4), n % 2) for n in range(2400))

        class Net(torch.nn.Linear):
            calls = 0
            def forward(self, x):
                self.calls += 1
                if self.calls > 12 and torch.distributed.is_initialized() and torch.distributed.get_rank():
                    raise ValueError("boom")
                return super().forward(x)
        """,
    )
    job = "data=custom", "data._target_=own.rows", "data.val_size=0", "data.test_size=0", "model._target_=own.Net"
    with pytest.raises(trainkit.RunFailed, match="rank 1 raised ValueError: boom"):
        train(*job, "device.count=2", "out=run")
    assert "boom" in metrics("run")["error"] and "boom" in Path("run/train.log").read_text()


def test_ranks_stop_die_and_resume_together():
    write(
        "pace.py",
        """
        import os, time, pytorch_lightning as pl

        class Pace(pl.Callback):
            def on_train_batch_end(self, *arguments):
                time.sleep(0.1 * os.path.exists("slowly"))
        """,
    )
    Path("slowly").touch()  # so that the run outlasts the signals on any machine
    arguments = *NOISY, "device=cpu", "device.count=2", "epochs=3", "save_every=0.05"
    arguments += ("callbacks=[{_target_:pace.Pace}]",)
    for turn, (victim, number, status) in enumerate(
        [(1, signal.SIGKILL, 1), (1, signal.SIGTERM, 143), (None, signal.SIGKILL, -9)]
    ):
        before = max(saved_step("run"), 0)
        process = start("resume", "run") if turn else start(*arguments, "out=run")
        wait_for(lambda before=before: saved_step("run") > before, process)
        parent = psutil.Process(process.pid)
        ranks = parent.children()
        listening = [c.laddr.ip for p in (parent, *ranks) for c in p.net_connections() if c.status == "LISTEN"]
        assert len(ranks) == 2 and all(ipaddress.ip_address(ip).is_loopback for ip in listening)
        (parent if victim is None else ranks[victim]).send_signal(number)
        err = process.communicate(timeout=60)[1]
        assert process.returncode == status and "Traceback" not in err
        assert ("was killed by SIGKILL" in err) == (status == 1)
        assert_all_end(ranks)
    Path("slowly").unlink()
    assert_identical(trainkit.resume("run", quiet=True), train(*arguments))


# torchrun's store listens on every interface, so both nodes run in a network namespace that has only loopback.
TWO_NODES = """
import fcntl, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh14x", b"lo", 0x41))  # bring loopback up
launch = "--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port=29511 --local-addr=127.0.0.1".split()
command = [sys.executable, "-m", "torch.distributed.run", *launch]
nodes = [subprocess.Popen([*command, f"--node-rank={n}", "-m", "trainkit", *sys.argv[1:]]) for n in range(2)]
sys.exit(any([node.wait() for node in nodes]))
"""


def test_two_nodes_under_torchrun():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = ["unshare", "-rn", sys.executable, "-c", TWO_NODES, *EXACT, "device.nodes=2"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout
    assert printed.count("run: ") == 1
    (run,) = Path("outputs").iterdir()
    assert_as_one_process(run)
