from trainkit import api, console
from trainkit.commands import Parser
from trainkit.runs.folder import OUTPUTS


def main(arguments: list[str]) -> None:
    parser = Parser("lr-find")
    parser.add_config()
    parser.add_argument("--output", "-o", default=OUTPUTS / "lr-find.png", metavar="FILE", help="default: %(default)s")
    given = parser.parse_intermixed_args(arguments)
    where = {"config_dir": given.config_dir, "config_name": given.config_name, "trust": given.trust}
    print(f"optim.lr={api.lr_find(*given.overrides, picture=given.output, **where):g}")
    console.say(f"loss against rate: {given.output}")
