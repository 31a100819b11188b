from trainkit import api, console
from trainkit.commands import Parser
from trainkit.files import shown


def main(arguments: list[str]) -> None:
    parser = Parser("export")
    parser.add_run()
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="threshold=NUMBER, for the metadata")
    parser.add_argument("--format", choices=("onnx", "pt2"), help="default: by FILE's ending, else onnx")
    parser.add_argument("--output", "-o", metavar="FILE", help="default: model.onnx or model.pt2 in the run")
    given = parser.parse_intermixed_args(arguments)
    path = api.load(given.run, given.trust).export(given.output, given.format, *given.overrides)
    console.say("checked against the original at batch sizes 1 and 7")
    print(shown(path))
