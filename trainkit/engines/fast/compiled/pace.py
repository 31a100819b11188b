"""How many steps go into a call, and on how many threads. Neither changes a result, so both go by the clock."""

import math

CALL = 0.02  # seconds. Long enough to hide Python, and to meet another program's turn on a core.
SOONEST, LATEST = 0.1, 3.0  # seconds between two trials


class Pace:
    """Threads that wait for each other are slower than one, once another program has one of their cores.

    So now and then it tries half as many, or twice as many, and keeps whichever was quicker.
    """

    def __init__(self, most: int) -> None:
        self.most = self.threads = self.best = most
        self.step = math.inf  # seconds, on `threads`
        self.seconds, self.steps = 0.0, 0.0  # since the last verdict
        self.of_best, self.doubles = math.inf, False
        self.wait, self.left = SOONEST, 0.0

    def most_steps(self) -> int:
        return max(int(CALL / self.step), 1)

    def note(self, steps: float, seconds: float) -> None:
        self.seconds, self.steps = self.seconds + seconds, self.steps + steps
        self.step = max(self.seconds / self.steps, 1e-7)
        if self.seconds >= CALL / 2 and self.most > 1:
            self._judge()
        if self.seconds >= CALL / 2:
            self.seconds = self.steps = 0

    def _judge(self) -> None:
        if self.threads == self.best:
            self.left -= self.seconds
            self.of_best = self.step
            if self.left <= 0:
                self.doubles = self.best == 1 or (self.best < self.most and not self.doubles)
                self.threads = min(2 * self.best, self.most) if self.doubles else (self.best + 1) // 2
        else:
            wins = self.step < self.of_best
            self.wait = SOONEST if wins else min(2 * self.wait, LATEST)
            self.best = self.threads = self.threads if wins else self.best
            self.left = self.wait
