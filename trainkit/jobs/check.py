"""All that a run does before it makes its folder."""

import math
from dataclasses import dataclass

from trainkit.config.build import build
from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.errors import Mistake
from trainkit.jobs import report
from trainkit.jobs.options import Options
from trainkit.jobs.train import memory_advice, start_from_init
from trainkit.training.isolation import isolated
from trainkit.training.probe import probe


@dataclass
class Checked:
    report: list[str]
    monitor: str
    task: str
    code: dict[str, str]  # the user's files that the run imports: each one's name in code/, and where it is


def check(config: Config, options: Options) -> Checked:
    with isolated(), memory_advice(), UserCode(config).importable() as code:
        setup = build(config, loaded=options.loaded)
        start_from_init(config, setup)
        loss = probe(setup, setup.batch_size)
        files = {name: code.origins[name] for name in code.read()}
    if not math.isfinite(loss):
        raise Mistake(f"the loss on the first batch is {loss}. Check the model and the loss, or use a wider precision.")
    lines = [*report.header(config, setup), f"ok      one batch went forward and backward, with loss {loss:.4g}"]
    return Checked(lines, setup.monitor, setup.data.description.task, files)
