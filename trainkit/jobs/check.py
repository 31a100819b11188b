"""All that a run does before it makes its folder."""

import math
from dataclasses import dataclass

from trainkit.config.tree import Config
from trainkit.errors import Mistake
from trainkit.jobs import folds, telling
from trainkit.jobs.guard import guarded
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import make_recipe
from trainkit.tasks import OwnLoss
from trainkit.tasks.probe import probe
from trainkit.training.recipe import FoldRecipe


@dataclass
class Checked:
    report: list[str]
    monitor: str
    mode: str
    comparable: str | None  # the metric that ranks runs whose losses differ
    code: dict[str, str]  # the user's files that the run imports: each one's name in code/, and where it is
    folds: int
    may_fold: bool  # whether it could have several members


def check(config: Config, options: Options) -> Checked:
    with guarded(config) as code:
        recipe, verdict = make_recipe(config, options), "the module trained and validated one batch"
        if not config.has_own_module:
            one = recipe.members[0] if isinstance(recipe, FoldRecipe) else recipe
            loss = probe(one.task, one.splits["train"], one.batch_size)
            if not math.isfinite(loss):
                raise Mistake(
                    f"the loss on the first batch is {loss}. Check the model and the loss, or use a wider precision."
                )
            verdict = f"one batch went forward and backward, with loss {loss:.4g}"
        files = {name: code.origins[name] for name in code.read()}
    report = [*telling.header(config, recipe), f"ok      {verdict}"]
    may_fold = not (folds.obstacle(config) or isinstance(recipe.task, OwnLoss))
    return Checked(report, *recipe.monitor, recipe.task.COMPARABLE, files, config["folds"], may_fold)
