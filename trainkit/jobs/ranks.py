"""Several processes that train one run: started here on one machine, or by torchrun or SLURM on several."""

import math
import os
import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment

from trainkit import devices
from trainkit.config.tree import Config
from trainkit.devices import Ranks
from trainkit.errors import Interrupted, Mistake, RunFailed
from trainkit.files import shown
from trainkit.jobs.options import Options
from trainkit.processes import Child, Message, ending
from trainkit.runs.folder import RunFolder

T = TypeVar("T")
GRACE = 5.0  # seconds
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Srun(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning refuses `srun -n`, which trainkit's own count of the ranks has no trouble with."""


def world_size(config: Config) -> int:
    return config["device"]["count"] * config["device"]["nodes"]


def launcher(config: Config) -> ClusterEnvironment | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # A batch script that calls trainkit once, with no srun, has SLURM's variables too.
    if world_size(config) > 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Srun(auto_requeue=False)
    return None


@contextmanager
def joined(config: Config) -> Iterator[Ranks]:
    """This process's place among the ranks that a launcher started, or else a place alone."""
    cluster, world = launcher(config), world_size(config)
    if cluster and cluster.world_size() != world:
        raise Mistake(
            f"{cluster.world_size()} processes were launched, but device.count x device.nodes is {world}. "
            "Set device.nodes to the number of machines, and device.count to the processes on each."
        )
    if not cluster and config["device"]["nodes"] > 1:
        raise Mistake(f"device.nodes={config['device']['nodes']} needs a launcher: start it with torchrun or srun.")
    if not cluster or world == 1:
        yield Ranks()
        return
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    with connected(config, Ranks(cluster.global_rank(), world, cluster.local_rank()), "env://") as team:
        yield team


@contextmanager
def connected(config: Config, team: Ranks, meeting_point: str) -> Iterator[Ranks]:
    device = devices.choose(config["device"]["type"], str(config["precision"]), config["device"]["count"], team.local)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Gloo carries the small agreements even on GPUs, where they would otherwise wait for the device.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, meeting_point, rank=team.rank, world_size=team.world)
    # Leaving waits for the other ranks. After a failure of this one alone, they are inside a collective for good.
    try:
        yield team
    except Interrupted:  # all ranks agree on that
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def ask_first(team: Ranks, work: Callable[[], T]) -> T:
    """Runs `work` on the first rank, and gives every rank its result or its mistake."""
    result: T | Exception | None = None
    if team.rank == 0:
        try:
            result = work()
        except (Mistake, RunFailed) as error:
            result = error
    result = team.from_first(result)
    if isinstance(result, Exception):
        raise result
    return result  # type: ignore[return-value]


@contextmanager
def on_first(team: Ranks, context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    with ExitStack() as stack:
        yield ask_first(team, lambda: stack.enter_context(context()))


def must_start(config: Config, team: Ranks) -> bool:
    return team.world < world_size(config)


def start(config: Config, folder: RunFolder, options: Options) -> None:
    """Starts this machine's ranks from the stored run, and watches them. If one dies, all end."""
    inbox: queue.Queue[tuple[Child, Message]] = queue.Queue()
    count = config["device"]["count"]
    # They meet in a file and talk over loopback: nothing listens on a network.
    env = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        children = [Child("trainkit.jobs.rank", inbox, env) for _ in range(count)]
        for rank, child in enumerate(children):
            stack.callback(child.kill)
            child.send(run=str(folder.path), rank=rank, meet=Path(scratch, "meet").as_uri(), quiet=options.quiet)
        ended: dict[Child, Message] = {}
        passed_on, deadline = False, math.inf
        while len(ended) < count and time.monotonic() < deadline:
            if options.stop.signal and not passed_on:
                children[0].send(signal=options.stop.signal)
                passed_on = True
            with suppress(queue.Empty):
                child, message = inbox.get(timeout=0.05)
                if "exit" not in message:
                    ended[child] = message
                elif child not in ended:
                    stack.close()
                    reason = f"rank {children.index(child)} {ending(message['exit'])}"
                    # A rank that failed for a reason of its own, such as memory, takes the others down with it.
                    reason = next((end["error"].rstrip(".") for end in ended.values() if "error" in end), reason)
                    raise _failure(folder, f"{reason}, so the run has stopped.")
                if message.get("error"):  # the others may wait for it for good. The first records a failure it shares.
                    deadline = min(deadline, time.monotonic() + GRACE * (child is not children[0]))
    outcome = next((end for end in ended.values() if "error" in end), None) or ended[children[0]]
    if outcome.get("signal"):
        raise Interrupted(outcome["signal"])
    if outcome.get("error"):
        raise _failure(folder, outcome["error"])


def _failure(folder: RunFolder, reason: str) -> RunFailed:
    if folder.sound_metrics.get("error") != reason:  # the first rank may have recorded only that it lost a peer
        folder.mark("failed", reason)
        folder.log(reason)
    failure = RunFailed(reason)
    failure.add_note(f"The run is in {shown(folder.path)}")
    return failure
