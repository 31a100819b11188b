import sys
from pathlib import Path

from trainkit import api, console
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("predict")
    parser.add_run()
    parser.add_argument("input", metavar="INPUT", help="a table, an image, a folder of images, or an array file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="how to read a table, as data.dayfirst=true")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--only", metavar="COLUMN", help="write the id and this one, under the target's name")
    given = parser.parse_intermixed_args(arguments)
    rows = api.load(given.run, given.trust).predict_csv(
        given.input, given.output or sys.stdout.buffer, *given.overrides, only=given.only
    )
    if given.output:
        console.say(f"wrote {rows:,} predictions to {given.output}")
