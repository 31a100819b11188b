from trainkit import api
from trainkit.commands import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("check")
    parser.add_config()
    given = parser.parse_intermixed_args(arguments)
    print(api.check(*given.overrides, config_dir=given.config_dir, config_name=given.config_name, trust=given.trust))
