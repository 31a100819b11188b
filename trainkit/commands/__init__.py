"""Arguments in, messages out. Each command is a module with a `main`, imported only when it is used."""

import argparse
from pathlib import Path
from typing import NoReturn

from trainkit.errors import Mistake

COMMANDS = {
    "train": "Train. The word may be left out; add -m to sweep.",
    "check": "Validate a config, describe the data and the model, and try one batch.",
    "lr-find": "Suggest a learning rate, and draw loss against rate.",
    "resume": "Continue a run or a sweep in place.",
    "evaluate": "Score the best checkpoint on the test split, or on labelled input.",
    "explain": "Show which columns a run uses, and the rows on which it fails.",
    "predict": "Write a CSV row for each input row or image.",
    "export": "Write a standalone ONNX or pt2 model.",
    "runs": "List runs: status, the settings that differ, the metrics.",
    "board": "Serve TensorBoard on 127.0.0.1.",
    "init": "Write a small experiment and a model file to edit.",
    "completion": "Print the script for shell completion.",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, add_help: bool = True) -> None:
        super().__init__(f"trainkit {command}", description=COMMANDS[command], allow_abbrev=False, add_help=add_help)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: --") and self.prog.endswith(("train", "check", "lr-find")):
            message += ". Settings are written KEY=VALUE, as in epochs=3"
        raise Mistake(f"{message}. See `{self.prog} --help`.")

    def add_trust(self) -> None:
        self.add_argument("--trust", action="store_true", help="run the code that someone else's run names")

    def add_run(self, help: str = "a run folder, or a sweep folder for its winner") -> None:
        self.add_argument("run", metavar="RUN", help=help)
        self.add_trust()

    def parse_with_labelled_input(self, arguments: list[str]) -> argparse.Namespace:
        """RUN [INPUT] [KEY=VALUE ...]"""
        self.add_run()
        self.add_argument("input", nargs="?", metavar="INPUT", help="a labelled table, class folders, or an .npz")
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="threshold=; data.path= for moved data")
        given = self.parse_intermixed_args(arguments)
        if given.input and "=" in given.input and not Path(given.input).exists():
            given.input, given.overrides = None, [given.input, *given.overrides]
        return given

    def add_config(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        self.add_argument("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="search here first")
        self.add_argument("--config-name", "-cn", metavar="NAME", help="the primary config, in place of trainkit's")
        self.add_trust()
