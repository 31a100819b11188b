"""What to do next with a finished run or sweep."""

import re
from pathlib import Path
from typing import Any

from trainkit import console
from trainkit.config.sources import option_of, root_values
from trainkit.files import read_json
from trainkit.runs.folder import RunFolder

FEW_PHOTOS = 20_000


def with_a_backbone(run: RunFolder, described: dict[str, Any]) -> list[str]:
    """For text or few photos that a built-in model has learned from scratch."""
    kinds, record = [part["kind"] for part in described.get("media", ())], run.record
    few = run.metrics["step"] * record.get("batch_size", 1) < FEW_PHOTOS * run.metrics["epoch"]
    suits = "text" in kinds or (few and ("image" in kinds or described.get("source") == "images"))
    target, arguments = run.config["model"]["_target_"], record.get("command", [])[1:]
    if not suits or option_of("model", target) in (None, "pretrained") or not any("data.path" in a for a in arguments):
        return []
    kept = (word for word in arguments if re.match(r"[+]*(data|device|seed|threshold|loss)\b", word))
    return [console.command(*(word for word in kept if not re.match(r"data.(augment|size)", word)), "model=pretrained")]


def for_a_rare_class(run: RunFolder) -> list[str]:
    """With calibrated probabilities, a rare class is seldom the likelier one."""
    usual = root_values()["threshold"]
    if run.metrics.get("val/recall", 1) >= 0.5 or "loss" not in run.config or run.config.get("threshold") != usual:
        return []
    found = f"note: a probability above {usual} finds {run.metrics['val/recall']:.0%} of the positive class."
    return [f"{found} To find more, train with threshold=f1, or give predict or export one such as threshold=0.1."]


def next_steps(path: Path, run: RunFolder) -> None:
    """Each command works as printed, so `predict` is offered only where the run's own files can be its input."""
    config, described = run.config, read_json(run.path / "data.json")
    data, commands = config["data"], [*with_a_backbone(run, described), console.command("board", path)]
    if "optim" in config or any("test" in name or "val" in name for name in run.metrics):
        commands.append(console.command("evaluate", path))
    if (
        "loss" in config
        and described.get("output") != "unknown"
        and described.get("inputs", {}).get("field") != "anything"
    ):
        if data["_target_"].startswith(("trainkit.data.tables", "trainkit.data.images")):
            source = Path(data["test_path"] or data["path"])
            commands.append(console.command("explain", path))
            commands.append(console.command("predict", path, source, "-o", path / "predictions.csv"))
        commands.append(console.command("export", path))
    console.say("\n".join(["", *for_a_rare_class(run), "next:", *(f"  {command}" for command in commands)]))
