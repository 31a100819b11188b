"""Starts trainkit's processes by forking this one, which has its imports done. They are as real as any.

Tests marked `spawns` start theirs as users do.
"""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback

from trainkit.config.usercode import UserCode


class Popen(subprocess.Popen):
    def __init__(self, command, *arguments, **options):
        words = [word for word in command if word != "-P"] if isinstance(command, list) else []
        ours = words[:2] == [sys.executable, "-m"] and str(words[2]).startswith("trainkit")
        # Only what `start` and `Child` ask for is supported.
        self.forks = ours and options.get("start_new_session") and not options.get("preexec_fn")
        self.words, self.options = words[2:], options
        super().__init__(command, *arguments, **options)

    def _execute_child(self, *given):
        if not self.forks:
            return super()._execute_child(*given)
        ends = given[10:16]  # the pipes: the child's and the parent's end of its input, and the reverse of its outputs
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return self._close_pipe_fds(*ends)
        status = 1
        try:
            self._become_new(dict(enumerate([ends[0], ends[3], ends[5]])))
            runpy.run_module(self.words[0], run_name="__main__")
            status = 0
        except SystemExit as end:
            status = end.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    def _become_new(self, pipes):
        os.setsid()
        gc.freeze()
        for number, pipe in pipes.items():
            os.dup2(pipe if pipe >= 0 else number, number)
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, nothing, *self.options.get("pass_fds", ())}:
            os.dup2(nothing, number)  # not closed: an object of the parent's may still own the number
        sys.stdin, sys.stdout, sys.stderr = (open(n, "w" if n else "r", closefd=False) for n in range(3))  # noqa: SIM115
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for hook in [finder for finder in sys.meta_path if isinstance(finder, UserCode)]:
            sys.meta_path.remove(hook)
        os.environ.update(self.options.get("env") or {})
        sys.argv = list(map(str, self.words))
