import importlib.util
import re
from pathlib import Path

from trainkit import console
from trainkit.commands import Parser
from trainkit.errors import Mistake
from trainkit.files import write

EXPERIMENT = """\
# @package _global_
# Run with `trainkit experiment={name}`. Any key here can be changed on the command line too.
defaults:
  - override /data: digits  # or table, images, arrays, custom, mnist, ...
  - override /model: custom
  - override /optim: adamw

# For your own spreadsheet, choose `table` above, and say where it is and what to predict:
# data:
#   path: churn.csv
#   target: Churn

model:
  _target_: {name}.Net  # class Net in {name}.py
  hidden: 128  # goes to its constructor

optim:
  lr: 0.003

epochs: 20
batch_size: 64
"""
MODEL = '''\
from torch import Tensor, nn


class Net(nn.Module):
    """trainkit passes in the sizes that a constructor asks for: in_features, in_shape, in_channels, out_features."""

    def __init__(self, in_features: int, out_features: int, hidden: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_features, hidden),
            nn.ReLU(),
            nn.Linear(hidden, out_features),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)  # a raw score for each class, or a value for each target
'''


def main(arguments: list[str]) -> None:
    parser = Parser("init")
    parser.add_argument("name", nargs="?", default="my_net", metavar="NAME", help="of both files; default: my_net")
    name = parser.parse_args(arguments).name
    files = {Path("experiments", f"{name}.yaml"): EXPERIMENT.format(name=name), Path(f"{name}.py"): MODEL}
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise Mistake(f"'{name}' must work as a Python module's name: letters, digits and underscores.")
    if taken := [str(path) for path in files if path.exists()]:
        raise Mistake(f"{' and '.join(taken)} would be overwritten. Give another name: trainkit init NAME")
    if importlib.util.find_spec(name):
        raise Mistake(f"{name}.py would hide the Python module of that name. Give another name.")
    for path, text in files.items():
        write(path, text, Mistake)
        print(path)
    console.say(
        f"\nnext:\n  {console.command('check', f'experiment={name}')}\n  {console.command(f'experiment={name}')}"
    )
