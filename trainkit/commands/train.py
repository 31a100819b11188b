import trainkit
from trainkit import api
from trainkit.commands import COMMANDS, Parser
from trainkit.config.compose import Composer, parse_all
from trainkit.config.tree import GROUPS
from trainkit.errors import Mistake, suggest
from trainkit.files import shown
from trainkit.runs.folder import to_yaml

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
HELP = """\
usage: trainkit [-m] [KEY=VALUE ...]
       trainkit COMMAND [--help] ...

  trainkit model=lenet optim=adam
  trainkit data=table data.path=churn.csv data.target=Churn
  trainkit -m optim=adam,sgd optim.lr=1e-2,1e-3

commands:
{commands}

groups (GROUP=CHOICE, then GROUP.KEY=VALUE):
{groups}

keys:
  epochs, batch_size, seed, precision, accumulate, clip_norm, clip_value, monitor, monitor_mode, patience,
  init, out, compute_loss, metrics, freeze, ema, fast, compile, threads, save_every, log_every, report_every,
  callbacks, trainer, vars

flags:
  -m, --multirun      sweep over every key that has several values
  -c, --cfg job       print the composed config; -p KEY prints one part
  -i, --info          print where configs are searched for, and which files were used
  --config-dir DIR    search here first; ./configs and ./experiments are always searched
  --config-name NAME  the primary config; `--config-dir RUN --config-name config` repeats a run
  -q, --quiet         print errors alone
  --trust             run the code that someone else's run names
  --version"""


def main(arguments: list[str]) -> None:
    parser = Parser("train", add_help=False)
    parser.add_config()
    for flags in (["--help", "-h"], ["--multirun", "-m"], ["--run", "-r"], ["--quiet", "-q"], ["--resolve"]):
        parser.add_argument(*flags, action="store_true")
    parser.add_argument("--version", action="version", version=f"trainkit {trainkit.__version__}")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    given = parser.parse_intermixed_args(arguments)
    if given.info and given.info not in INFO:  # it has taken the override after it
        given.overrides.append(given.info)
    where = {"config_dir": given.config_dir, "config_name": given.config_name, "trust": given.trust}
    if given.help:
        print(help_text(Composer(**where)))
    elif given.cfg or given.info:
        show(Composer(**where), given.overrides, given.multirun, given.cfg, given.package)
    else:
        (api.sweep if given.multirun else api.train)(*given.overrides, quiet=given.quiet, **where)


def help_text(composer: Composer) -> str:
    return HELP.format(
        commands="\n".join(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()),
        groups="\n".join(f"  {group:<12}{', '.join(composer.options(group))}" for group in GROUPS),
    )


def show(composer: Composer, arguments: list[str], sweeping: bool, cfg: str | None, package: str | None) -> None:
    """Prints the config, and for --info (when `cfg` is None) where it came from."""
    config = composer.compose([override for override in parse_all(arguments, sweeping) if not override.space])
    if cfg is None:
        folders = [
            shown(folder) for folder in dict.fromkeys([*composer.configs, *composer.experiments]) if folder.is_dir()
        ]
        for title, paths in (("Search path", folders), ("Files used, in order", [path for path, _ in config.files()])):
            print(f"# {title}:", *(f"#   {path}" for path in paths), sep="\n")
    hydra = {"hydra": {"launcher": config.launcher}}
    values = {"hydra": hydra, "all": hydra | config.values}.get(cfg or "job", config.values)
    for part in package.split(".") if package else ():
        if not isinstance(values, dict) or part not in values:
            raise Mistake(f"the config has no '{package}'. {suggest(part, values if isinstance(values, dict) else [])}")
        values = values[part]
    print(to_yaml(values).removesuffix("...\n"), end="")
