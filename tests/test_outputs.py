"""Where predictions, exports and printed lines go."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import TINY, customers, metrics, start, train, write, write_photos

import trainkit
from trainkit.cli import run as command
from trainkit.processes import Stop

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")


@pytest.fixture
def table_run():
    for name in ("t.csv", "test.csv", "c.csv"):
        customers(60, seed=len(name)).to_csv(name, index=False)
    return train("data=table", "data.path=t.csv", "data.test_path=test.csv", "data.target=churn", "epochs=1", "out=run")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_output_never_destroys_an_input_or_a_runs_file(cli, table_run, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    shutil.copytree("run", "other")
    os.link("c.csv", "hard.csv")
    os.link("run/checkpoints/best.ckpt", "hard.ckpt")
    os.symlink("c.csv", "soft.csv")
    os.symlink("other", "alias")
    write("notes.pt2", "mine")
    before = contents()
    precious = ["t.csv", "test.csv", "hard.ckpt", "run/checkpoints/last.ckpt", "run/code/x.py", "alias/metrics.json"]
    for name in ("c.csv", "~/c.csv", "run/../c.csv", "hard.csv", "soft.csv", *precious):
        status, _, err = cli("predict", "run", "~/c.csv", "-o", name)
        assert status == 2 and "would be lost" in err, name
    for name in ("c.csv", "soft.csv", "notes.pt2", *precious):
        status, _, err = cli("export", "run", "--format", "pt2", "-o", name)
        assert status == 2 and "would be lost" in err, name
    assert contents() == before


def test_predictions_do_not_replace_a_file_of_another_kind(cli, table_run):
    write("net.py", "mine")
    assert "is not a CSV file" in cli("predict", "run", "c.csv", "-o", "net.py")[2]
    assert Path("net.py").read_text() == "mine"


def test_a_folder_of_inputs_may_hold_its_predictions_but_loses_no_image(cli):
    train("data=images", f"data.path={write_photos('photos', count=4)}", "model=slnn", "epochs=1", "out=run")
    write_photos("new", count=2)
    assert "is the input too" in cli("predict", "run", "new", "-o", "new/red/1.png")[2]
    assert "is the run's data" in cli("predict", "run", "new", "-o", "photos/red/1.png")[2]
    assert [cli("predict", "run", "new", "-o", "new/out.csv")[0] for _ in range(2)] == [0, 0]


@needs_linux
def test_an_output_keeps_its_links_and_mode_but_a_link_in_a_run_is_not_followed(cli, table_run):
    expected = cli("predict", "run", "c.csv")[1]
    write("private.csv", "old").chmod(0o600)
    os.symlink("private.csv", "soft.csv")
    os.link(write("one.csv", "old" * 9999), "two.csv")
    os.symlink(write("mine.txt", "untouched").absolute(), "run/predictions.csv")
    with write("log.txt", "first\n").open("a") as log:
        os.symlink(f"/dev/fd/{log.fileno()}", "stdout")
        for name in ("soft.csv", "one.csv", "run/predictions.csv", "stdout", "/dev/null"):
            assert cli("predict", "run", "c.csv", "-o", name)[0] == 0
    assert {Path(name).read_text() for name in ("private.csv", "two.csv", "run/predictions.csv")} == {expected}
    assert Path("log.txt").read_text() == "first\n" + expected
    assert Path("soft.csv").is_symlink() and Path("private.csv").stat().st_mode & 0o777 == 0o600

    os.symlink(Path("mine.txt").absolute(), "run/model.pt2")
    shutil.copy(table_run.export(format="pt2"), "earlier.pt2")
    os.symlink("earlier.pt2", "latest.pt2")
    assert table_run.export("latest.pt2").is_symlink() and Path("mine.txt").read_text() == "untouched"


@needs_linux
def test_a_result_that_cannot_be_written_is_an_error_unless_its_reader_has_left(table_run, capfd, monkeypatch):
    read, pipe = os.pipe()
    os.close(read)
    for target, status in (("/dev/full", 1), (pipe, 0)):
        with open(target, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            assert command(["predict", "run", "c.csv"]) == command(["evaluate", "run"]) == status
            assert capfd.readouterr().err.count("cannot write to standard output: No space left") == 2 * status
            assert command(["resume", "run", f"epochs={3 - status}"]) == 0
        assert metrics("run")["epoch"] == 3 - status and capfd.readouterr()


CHATTY = """
    import sys, torch

    class Net(torch.nn.Linear):
        def __init__(self, in_features, out_features, fate=None):
            super().__init__(in_features, out_features)
            self.fate, self.calls = fate, 0
        def forward(self, x):
            print("x" * 9000), print("step", file=sys.stderr, flush=True)
            self.calls += 1
            if self.calls > 9 and self.fate:
                raise {"pipe": BrokenPipeError, "exit": SystemExit}[self.fate]()
            return super().forward(x.flatten(1))
"""
OWN = ("model=custom", "model._target_=net.Net", *TINY[1:], "device=cpu")


def test_training_needs_no_output_no_terminal_and_no_home(cli, monkeypatch):
    write("net.py", CHATTY)
    monkeypatch.setenv("TRAINKIT_STATE", "/dev/null/state")
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    monkeypatch.setattr("tempfile.tempdir", None)
    terminal, screen = os.openpty()
    env = {key: value for key, value in os.environ.items() if not key.startswith(("XDG_", "MPL"))}
    process = start(
        *OWN, "out=run", stdout=None, stderr=screen, preexec_fn=lambda: os.close(1), env=env | {"HOME": "/dev/null"}
    )
    os.close(screen)
    assert os.read(terminal, 4) == b"step"  # and so no complaint from matplotlib
    os.close(terminal)
    assert process.wait(90) == 0 and metrics("run")["status"] == "finished"
    assert cli("evaluate", "run")[0] == 0


def test_a_failed_run_never_exits_0(cli):
    write("net.py", CHATTY)
    status, _, err = cli(*OWN, "model.fate=exit", "out=a")
    assert status == 1 and "called sys.exit(None)" in err
    with pytest.raises(BrokenPipeError):
        cli(*OWN, "model.fate=pipe", "out=b")
    assert [trainkit.load(name).metrics["status"] for name in "ab"] == ["failed"] * 2


def test_under_nohup_a_hangup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Stop().on_signals() as stop:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stop.signal == 0
