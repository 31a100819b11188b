"""One rank of a run on one machine. `ranks.start` runs this module, and holds the run's lock meanwhile."""

import os
import threading
import time
import traceback
from pathlib import Path

from trainkit import streams
from trainkit.errors import Interrupted, Mistake, RunFailed
from trainkit.processes import Parent, Stop
from trainkit.startup import own_the_process, slow_imports


def main() -> None:
    parent, stop = Parent(), Stop()
    messages = iter(parent)
    task = next(messages)

    def listen() -> None:
        for message in messages:
            stop.signal = message["signal"]

    threading.Thread(target=listen, daemon=True).start()
    with streams.tolerant(), stop.on_signals():  # a scheduler signals every process of a job
        try:
            train(Path(task["run"]), task["rank"], task["meet"], task["quiet"], stop)
            parent.send()
        except Interrupted as interrupted:
            parent.send(signal=interrupted.signal)
        except (Mistake, RunFailed) as error:
            parent.send(error=str(error))
        except Exception as error:
            if "by peer" in str(error):
                time.sleep(2)  # another rank has died, and the parent is about to name it
            traceback.print_exc()
            parent.send(error=f"rank {task['rank']} raised {type(error).__name__}: {error}")
    os._exit(0)  # a clean exit would wait for ranks that may be gone


def train(path: Path, rank: int, meeting_point: str, quiet: bool, stop: Stop) -> None:
    own_the_process()
    with slow_imports(lightning=True):
        from trainkit.jobs.train import run
    from trainkit.config import stored
    from trainkit.devices import Ranks
    from trainkit.jobs import ranks
    from trainkit.jobs.guard import guarded
    from trainkit.jobs.options import Options
    from trainkit.jobs.recipe import make_recipe
    from trainkit.jobs.resume import last_checkpoint
    from trainkit.runs.folder import RunFolder

    folder, options = RunFolder.open(path), Options(quiet=quiet, stop=stop)
    config = stored.open_config(folder, trusted=True)  # the parent has opened it already
    team, checkpoint = Ranks(rank, ranks.world_size(config), rank), last_checkpoint(folder)
    with guarded(config) as code, ranks.connected(config, team, meeting_point):
        run(
            config, make_recipe(config, options, team, folder.record, not checkpoint), code, folder, checkpoint, options
        )


if __name__ == "__main__":
    main()
