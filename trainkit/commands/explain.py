from trainkit import api
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    given = Parser("explain").parse_with_labelled_input(arguments)
    print(api.load(given.run, given.trust).explain(given.input, *given.overrides))
