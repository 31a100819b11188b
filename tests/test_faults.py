import errno
import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_identical, metrics, refused, start, stop_at, train, weights, write

import trainkit
from trainkit.runs import checkpoints
from trainkit.runs.folder import RunFolder

SABOTAGE = """
    import torch, pytorch_lightning as pl

    class At(pl.Callback):
        def __init__(self, what):
            self.what = what
        def on_train_batch_end(self, trainer, module, *rest):
            if trainer.global_step == 30 and self.what == "memory":
                torch.empty(1 << 60, dtype=torch.uint8)
            if trainer.global_step == 30 and self.what == "bug":
                raise KeyError("mine")
            if trainer.global_step == 30:
                module.model.dense1.bias.data[0] = float(self.what)
"""


@pytest.mark.parametrize(
    ("what", "save_every", "words"),
    [
        ("nan", 60, "the loss became nan at step 31. Lower optim.lr"),
        ("inf", 0, "the weights of dense1.bias stopped being finite at step 30"),  # tanh hides it from the loss
        ("memory", 0, "Lower batch_size, and raise accumulate"),
    ],
)
def test_a_failure_is_explained_and_keeps_good_checkpoints(cli, what, save_every, words):
    write("sabotage.py", SABOTAGE)
    status, _, err = cli(
        *TINY, f"callbacks=[{{_target_:sabotage.At,what:'{what}'}}]", f"save_every={save_every}", "out=run"
    )
    assert status == 1 and words in err
    assert metrics("run")["status"] == "failed" and words in metrics("run")["error"]
    for name in ("best", "last")[: 1 if save_every else 2]:
        assert all(value.isfinite().all() for value in weights("run", name).values())


def test_a_real_divergence_is_caught_inside_a_chunk():
    with pytest.raises(trainkit.RunFailed, match=r"the loss became (inf|nan) at step [2-9]\."):
        train(*TINY, "loss=mse", "optim=sgd", "optim.lr=1e12")


def test_a_bug_in_a_callback_keeps_its_traceback():
    write("sabotage.py", SABOTAGE)
    with pytest.raises(KeyError, match="mine"):
        train(*TINY, "callbacks=[{_target_:sabotage.At,what:bug}]", "out=run")
    assert metrics("run")["status"] == "failed"


def test_a_write_that_really_fails_leaves_the_last_checkpoint():
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    stop_at(30, train, *TINY, "out=run")
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    process = start("resume", "run", preexec_fn=limit_file_size)
    err = process.communicate()[1]
    assert process.returncode == 1 and "cannot write" in err and "last.ckpt" in err and "Traceback" not in err
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before
    assert_identical(trainkit.resume("run", quiet=True), train(*TINY))


def test_a_full_disk_at_the_start_leaves_no_folder(cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    status, _, err = cli(*TINY, "out=run")
    assert status == 1 and f"cannot write {Path('run/config.yaml').absolute()}: No space left" in err
    assert not os.listdir()


def test_out_never_overwrites():
    write("taken/notes.txt", "mine")
    assert "already has files" in refused(*TINY, "out=taken")
    assert "cannot write" in refused(*TINY, "out=taken/notes.txt/run")
    assert os.listdir("taken") == ["notes.txt"]
    Path("empty").mkdir()
    assert train(*TINY, "out=empty").path == Path("empty").absolute()


@pytest.mark.parametrize("out", [None, "same"])
def test_runs_started_together_never_share_a_folder(out):
    def create(number):
        try:
            with RunFolder.create(out, "net", lambda folder: folder.write_record({"by": number})) as folder:
                return folder.path, folder.record["by"] == number
        except trainkit.Mistake:
            return None

    with ThreadPoolExecutor(8) as pool:
        made = dict(filter(None, pool.map(create, range(8))))
    assert list(made.values()) == [True] * (1 if out else 8)


@pytest.mark.parametrize("damage", [lambda b: b[:1000], lambda b: b"", lambda b: b[:9000] + b"\xff\xfe" + b[9002:]])
def test_a_damaged_checkpoint_gets_a_clear_message(cli, damage):
    run = train(*TINY)
    best, last = (run.path / "checkpoints" / name for name in ("best.ckpt", "last.ckpt"))
    best.write_bytes(damage(best.read_bytes()))
    status, _, err = cli("evaluate", run.path)
    assert status == 2 and "best.ckpt is damaged" in err
    assert cli("resume", run.path)[0] == cli("evaluate", run.path)[0] == 0
    last.write_bytes(damage(last.read_bytes()))
    assert "last.ckpt is damaged" in cli("resume", run.path, "epochs=3")[2]


def test_saving_is_paced_by_time(monkeypatch):
    saved, original = [], checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda path, content: saved.append(path.name) or original(path, content))
    train("data=curve", "epochs=300")
    assert saved == ["last.ckpt", "best.ckpt"]


def test_a_newer_format_is_refused(cli):
    run = train(*TINY)
    record = json.loads((run.path / "run.json").read_text())
    assert record["format"] == 2 and record["versions"]["torch"] == torch.__version__
    (run.path / "run.json").write_text(json.dumps(record | {"format": 3}))
    for command in (["resume", run.path], ["evaluate", run.path], ["runs"], [f"init={run.path}"]):
        assert "Upgrade trainkit" in cli(*command)[2]


def test_a_lost_last_checkpoint_never_costs_the_best_one(cli):
    write("sabotage.py", SABOTAGE)
    broken = (*TINY, "callbacks=[{_target_:sabotage.At,what:'nan'}]")
    train(*TINY, "out=finished")
    stop_at(30, train, *TINY, "out=interrupted")
    cli(*broken, "save_every=0", "out=failed")
    for run in map(Path, ("finished", "interrupted", "failed")):
        (run / "checkpoints/last.ckpt").unlink()
        for _ in range(2):  # and then with no metrics.json to go by
            before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
            status, _, err = cli("resume", run)
            assert status == 2 and "last.ckpt is missing" in err and "init=RUN" in err
            assert before == {path: path.read_bytes() for path in before}
            (run / "metrics.json").write_text("")
    cli(*broken, "out=unsaved")  # it fails before its first save, and so may start again
    best = Path("unsaved/checkpoints/best.ckpt").read_bytes()
    assert "at step 31" in cli("resume", "unsaved")[2]
    assert Path("unsaved/checkpoints/best.before-restart.ckpt").read_bytes() == best


def without(path, key):
    Path(path).write_text(json.dumps({k: v for k, v in json.loads(Path(path).read_text()).items() if k != key}))


def test_a_resume_mends_what_the_checkpoint_and_the_data_allow(cli):
    whole = train(*TINY)
    stop_at(30, train, *TINY, "out=run")
    for damage in ('{"status": "runn', "[]", '{"status": "finished"}'):  # from the second on, the run has finished
        Path("run/metrics.json").write_text(damage)
        assert "`trainkit resume` on the run writes it again" in cli("runs", "run")[2]
        assert_identical(trainkit.resume("run", quiet=True), whole)
    Path("run/data.json").write_text(Path("run/data.json").read_text().replace('"center"', '"middle"'))
    assert "data.json is damaged: it has no 'center'" in cli("evaluate", "run")[2]
    assert trainkit.resume("run", quiet=True).evaluate() == whole.evaluate()


def test_a_record_with_keys_missing_is_used_as_far_as_it_goes(cli):
    stop_at(30, train, *TINY, "out=run")
    kept = {key: RunFolder.open("run").record[key] for key in ("format", "data_fingerprint")}
    Path("run/run.json").write_text(json.dumps(kept | {"choices": None, "resumes": 3, "speed": {}}))
    assert cli("evaluate", "run")[0] == cli("runs", "run")[0] == 0
    assert_identical(trainkit.resume("run", quiet=True), train(*TINY))
    without("run/run.json", "data_fingerprint")
    for command in (["evaluate", "run"], ["resume", "run", "epochs=3"]):
        status, _, err = cli(*command)
        assert status == 2 and "run.json is damaged: it has no 'data_fingerprint'" in err
