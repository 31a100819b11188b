import json

from trainkit import api, console
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("evaluate")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_with_labelled_input(arguments)
    metrics = api.load(given.run, given.trust).evaluate(given.input, *given.overrides)
    labels = {"test": "input"} if given.input else {}
    print(json.dumps(metrics) if given.json else console.metrics_table(metrics, labels))
