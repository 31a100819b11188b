"""A sweep as it runs: a live table on a terminal, and a line for each trial when piped."""

import sys
import time
from typing import Any, Self

from trainkit import console
from trainkit.config.space import Plan
from trainkit.processes import Message
from trainkit.sweeps.journal import Journal
from trainkit.sweeps.standings import Row, leaderboard

TOP = 10


def table(rows: list[Row]) -> str:
    names = [name for name in rows[0] if name != "error"]
    return console.table(names, [[row[name] for name in names] for row in rows])


class Display:
    def __init__(self, plan: Plan, journal: Journal, quiet: bool) -> None:
        self.plan, self.journal, self.quiet = plan, journal, quiet
        self.told = {trial.number for trial in journal.trials() if trial.status != "running"}
        self.running: dict[int, Message] = {}
        self.live: Any = None
        self.drawn = 0.0

    def __enter__(self) -> Self:
        if not self.quiet and sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self.live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self.live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.live:
            self.live.stop()

    def hear(self, message: Message) -> None:
        if "epoch" in message:
            self.running[message["trial"]] = message
        if self.live and time.monotonic() - self.drawn > 0.5:
            self._draw()
        elif not self.live and not self.quiet and ("ended" in message or "exit" in message):
            for trial in self.journal.trials():
                if trial.status != "running" and trial.number not in self.told:
                    self.told.add(trial.number)
                    score = f"{self.plan.monitor} {console.cell(trial.metrics.get(self.plan.monitor or '')):<8}" * bool(
                        trial.metrics
                    )
                    settings = " ".join(f"{key}={console.cell(value)}" for key, value in trial.settings.items())
                    console.say(
                        f"[{len(self.told)}/{self.plan.trials}] trial {trial.number:<3} "
                        f"{trial.status:<8} {score} {settings}"
                    )

    def _draw(self) -> None:
        from rich.text import Text

        rows = leaderboard(self.plan, self.journal.trials())
        running = [row for row in rows if row["status"] == "running"]
        for row in running:
            latest = self.running.get(row["trial"], {})
            row |= {self.plan.monitor or "": latest.get("score"), "epochs_run": latest.get("epoch")}
        shown = [row for row in rows if row["status"] != "running"][:TOP] + running[:TOP]
        text = f"{len(rows) - len(running)} of {self.plan.trials} trials done\n" + (table(shown) if shown else "")
        self.live.update(Text(text, no_wrap=True), refresh=True)
        self.drawn = time.monotonic()
