from trainkit import api
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("resume")
    parser.add_run("a run or sweep folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as epochs=50, or sweep.trials=80")
    parser.add_argument("--quiet", "-q", action="store_true", help="print errors alone")
    given = parser.parse_intermixed_args(arguments)
    api.resume(given.run, *given.overrides, quiet=given.quiet, trust=given.trust)
