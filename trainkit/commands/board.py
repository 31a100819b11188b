import contextlib
import io
import logging
import time
from pathlib import Path

from trainkit import console
from trainkit.commands import Parser
from trainkit.errors import Mistake
from trainkit.runs.folder import OUTPUTS


def main(arguments: list[str]) -> None:
    parser = Parser("board")
    parser.add_argument("folder", nargs="?", type=Path, default=OUTPUTS, metavar="DIR", help="default: outputs")
    parser.add_argument("--port", type=int, help="default: the first free one from 6006")
    given = parser.parse_args(arguments)
    if not given.folder.is_dir():
        raise Mistake(f"{given.folder} is not a folder. Train a run first, or name the folder that has your runs.")
    if not 0 <= (given.port or 0) <= 65535:
        raise Mistake("--port must be from 0 to 65535.")
    from tensorboard import program

    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with contextlib.redirect_stderr(io.StringIO()):  # its notes on TensorFlow, which is not needed
        board = program.TensorBoard()
        # The fast loader is a second server, which could outlive this one.
        board.configure(logdir=str(given.folder), host="127.0.0.1", port=given.port, load_fast="false")
        try:
            url = board.launch()
        except program.TensorBoardServerException as error:
            raise Mistake(f"{error.msg}. Choose another with --port.") from None
    print(url, flush=True)
    console.say("TensorBoard is serving at that address. Ctrl-C stops it.")
    while True:
        time.sleep(0.2)  # a Ctrl-C that lands on another thread does not wake this one
