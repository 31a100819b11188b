"""Every `_target_` of a config against its signature, before any is called."""

from trainkit.config import targets
from trainkit.config.tree import Config, without
from trainkit.config.validate import AUTO
from trainkit.data.description import Description
from trainkit.data.fields import Columns, Target
from trainkit.jobs import optimizing
from trainkit.jobs.parts import model_node
from trainkit.jobs.reading import collate_node, data_node


def check_signatures(config: Config) -> list[str]:
    sizes = Description("", Columns([1], ""), Target()).sizes()
    schedule = config.values.get("schedule")
    nodes = {
        "data": (data_node(config), ["splitter", "purpose", *["batch_size"] * config.has_own_module]),
        "model": (model_node(config), sizes),
        "optim": (without(config.values.get("optim", {}), "groups"), ["params"]),
        "schedule": (schedule and without(schedule, "interval"), optimizing.SCHEDULE_OFFERS),
        "trainer": (config["trainer"] | {"_target_": "pytorch_lightning.Trainer"}, []),
        "callbacks": (config["callbacks"], []),
    }
    if config["data"]["_target_"] == config["model"]["_target_"]:
        del nodes["data"]
    problems = []
    for key, (node, supplied) in nodes.items():
        if node and (not isinstance(node, dict) or node["_target_"] != AUTO):
            problems += targets.check(config, key, node, supplied)
    called = {"loss": config.values.get("loss"), "compute_loss": config["compute_loss"]}
    called |= {"data.collate": collate_node(config)}
    for key, node in (called | {f"metrics.{name}": node for name, node in config["metrics"].items()}).items():
        if node and node["_target_"] != AUTO:
            problems += targets.check_callable(config, key, node, 1 if key == "data.collate" else 2, sizes)
    return problems
