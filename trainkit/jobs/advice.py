"""What to do next with a finished run or sweep."""

from pathlib import Path

from trainkit import console
from trainkit.files import read_json
from trainkit.runs.folder import RunFolder


def next_steps(path: Path, run: RunFolder) -> None:
    """Each command works as printed, so `predict` is offered only where the run's own files can be its input."""
    config, described = run.config, read_json(run.path / "data.json")
    data, commands = config["data"], [console.command("board", path)]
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
    console.say("\nnext:\n" + "\n".join(f"  {command}" for command in commands))
