"""All that a run does before it makes its folder."""

import math

from trainkit.config.build import build
from trainkit.config.tree import Config
from trainkit.config.usercode import importable
from trainkit.errors import Mistake
from trainkit.jobs import report
from trainkit.jobs.options import Options
from trainkit.jobs.train import memory_advice, start_from_init
from trainkit.training.isolation import isolated
from trainkit.training.probe import probe


def check(config: Config, options: Options) -> tuple[list[str], str]:
    """Lines that describe the run, and the metric that it would monitor."""
    with isolated(), memory_advice(), importable(config):
        setup = build(config, loaded=options.loaded)
        start_from_init(config, setup)
        loss = probe(setup, setup.batch_size)
    if not math.isfinite(loss):
        raise Mistake(f"the loss on the first batch is {loss}. Check the model and the loss, or use a wider precision.")
    return [
        *report.header(config, setup),
        f"ok      one batch went forward and backward, with loss {loss:.4g}",
    ], setup.monitor
