"""What to do next with a finished run or sweep."""

from pathlib import Path

from trainkit import console
from trainkit.runs.folder import RunFolder


def next_steps(path: Path, run: RunFolder) -> None:
    """Each command works as printed, so `predict` is offered only where the run's own files can be its input."""
    data = run.config["data"]
    commands = [console.command("board", path), console.command("evaluate", path), console.command("export", path)]
    if data["_target_"].startswith(("trainkit.data.tables", "trainkit.data.images")):
        commands.insert(
            2, console.command("predict", path, Path(data["test_path"] or data["path"]), "-o", path / "predictions.csv")
        )
    console.say("\nnext:\n" + "\n".join(f"  {command}" for command in commands))
