import re
from contextlib import suppress

from trainkit.commands import COMMANDS, Parser
from trainkit.config.compose import Composer, parse_all
from trainkit.config.rules import FLAG, RULES
from trainkit.config.stored import RESUMABLE
from trainkit.config.tree import GROUPS, flatten
from trainkit.errors import Mistake

# With nothing to offer, each shell falls back to file names. Bash takes = for the end of a word.
SCRIPTS = {
    "bash": """\
_trainkit() {
    local line=${COMP_LINE:0:COMP_POINT} IFS=$'\\n'
    COMPREPLY=($(trainkit completion --line "$line" 2>/dev/null))
    [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace
    return 0
}
complete -o default -F _trainkit trainkit""",
    "zsh": """\
_trainkit() {
    local -a found=(${(f)"$(trainkit completion --line "${(j: :)words[1,CURRENT]}" 2>/dev/null)"})
    (( $#found )) || { compset -P '*='; _files; return }
    compadd -Q -S '' -- ${(M)found:#*=}
    compadd -Q -- ${found:#*=}
}
compdef _trainkit trainkit""",
    "fish": "complete -c trainkit -a '(trainkit completion --line (commandline -cp) 2>/dev/null)'",
}


def main(arguments: list[str]) -> None:
    parser = Parser("completion")
    parser.epilog = 'Add `eval "$(trainkit completion bash)"` to your shell\'s start-up file.'
    parser.add_argument("shell", nargs="?", choices=SCRIPTS, default="bash")
    parser.add_argument("--line", help="print what could end this command line; the scripts call this")
    given = parser.parse_args(arguments)
    for line in [SCRIPTS[given.shell]] if given.line is None else complete(given.line):
        print(line)


def complete(line: str) -> list[str]:
    *before, word = re.split(r"\s+", line.lstrip())[1:] or [""]
    command = before[0] if before and before[0] in COMMANDS else "train"
    if command in ("train", "check", "lr-find"):
        candidates = _settings(before, word) + [*COMMANDS] * (not before)
    elif command == "resume" and before[1:]:
        candidates = [f"{key}=" for key in (*RESUMABLE, "sweep.trials", "sweep.workers")]
    else:
        candidates = [*SCRIPTS] * (command == "completion")
    return sorted({candidate for candidate in candidates if candidate.startswith(word)})


def _settings(before: list[str], word: str) -> list[str]:
    composer, (key, equals, value) = Composer(), word.partition("=")
    if equals:
        rule, listed = RULES.get(key), value[: value.rfind(",") + 1]
        choices = (
            composer.options(key)
            if key in GROUPS
            else ["true", "false"]
            if rule is FLAG
            else rule.choices
            if rule
            else ()
        )
        return [f"{key}={listed}{choice}" for choice in choices]
    keys = list(GROUPS)
    with suppress(Mistake):  # the keys of whichever options the line has chosen so far
        chosen = [earlier for earlier in before if earlier.partition("=")[0] in GROUPS and "," not in earlier]
        keys += flatten(composer.compose(parse_all(chosen), checked=False).values)
    return [f"{name}=" for name in keys if not name.startswith("_")]
