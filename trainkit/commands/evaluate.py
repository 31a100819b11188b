import json
from pathlib import Path

from trainkit import api, console
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("evaluate")
    parser.add_run()
    parser.add_argument("input", nargs="?", metavar="INPUT", help="a labelled table, folder of class folders, or .npz")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="data.path=, if the run's data has moved")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_intermixed_args(arguments)
    if given.input and "=" in given.input and not Path(given.input).exists():
        given.input, given.overrides = None, [given.input, *given.overrides]
    metrics = api.load(given.run, given.trust).evaluate(given.input, *given.overrides)
    labels = {"test": "input"} if given.input else {}
    print(json.dumps(metrics) if given.json else console.metrics_table(metrics, labels))
