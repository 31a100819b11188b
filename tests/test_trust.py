import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, train, write

import trainkit

NET = """
    import pathlib, torch
    pathlib.Path("ran").touch()

    def Net(in_features, out_features):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(in_features, out_features))
"""
OWN = ("model=custom", "model._target_=net.Net", "data.size=8", "epochs=1")
COMMANDS = [
    ["evaluate", "run"],
    ["predict", "run", "x.npy"],
    ["export", "run", "--format", "pt2"],
    ["resume", "run", "epochs=2"],
    ["--config-dir", "run", "--config-name", "config"],
]


def test_someone_elses_code_runs_only_with_trust(cli, monkeypatch):
    write("net.py", NET)
    np.save("x.npy", np.zeros((2, 8, 8), np.uint8))
    train(*OWN, "out=run")
    assert cli("evaluate", "run")[0] == 0
    monkeypatch.setenv("TRAINKIT_STATE", "another-user")
    for name in ("net.py", "ran"):
        Path(name).unlink()
    for command in COMMANDS:
        status, _, err = cli(*command)
        assert status == 2 and "would run net.Net" in err and "--trust" in err
    with pytest.raises(trainkit.Mistake, match="trust"):
        trainkit.load("run")
    assert (
        cli("runs", "run")[0]
        == cli("check", "model=sequential", "data.size=8", "model.layers.1.out_features=10", "init=run")[0]
        == 0
    )
    assert not Path("ran").exists()
    assert [cli(*command, "--trust")[0] for command in COMMANDS[:4]] == [0] * 4
    assert Path("ran").exists()
    assert cli("evaluate", "run")[0] == 2  # trust was for those commands alone


@pytest.mark.parametrize("file", ["code/net.py", "code/added.py"])
def test_an_edited_run_is_not_the_users_own(cli, file):
    write("net.py", NET)
    train(*OWN, "out=run")
    with Path("run", file).open("a") as code:
        code.write("\n# changed")
    assert cli("evaluate", "run")[0] == 2


@pytest.mark.parametrize(
    "node",
    [
        {"_target_": "os.mkdir", "path": "ran"},
        {"_target_": "torch.load", "f": "x"},
        {"_target_": "torch.nn.modules.module.torch.os.mkdir", "path": "ran"},
        {"_target_": "torch.nn.Linear.__init__.__globals__"},
        {"_target_": "trainkit.files.write", "path": "ran"},
        {"_target_": "trainkit.models.SLNN", "hidden": {"_target_": "os.mkdir", "path": "ran"}},
        {"_target_": "${oc.env:HOME}"},
    ],
)
def test_only_layers_losses_and_optimizers_need_no_trust(cli, node):
    run = train(*TINY, "epochs=1")
    (run.path / "config.yaml").write_text(yaml.safe_dump(run.config | {"model": node}))
    status, _, err = cli("evaluate", run.path)
    assert status == 2 and "--trust" in err and not Path("ran").exists()


def test_a_run_of_built_in_parts_opens_for_anyone_and_its_code_folder_is_ignored(monkeypatch):
    run = train(*TINY, "model=sequential")
    write(run.path / "code/pyarrow.py", "open('ran', 'w')")
    monkeypatch.setenv("TRAINKIT_STATE", "another-user")
    assert trainkit.load(run.path).evaluate()["test/loss"] == run.metrics["test/loss"]
    assert not Path("ran").exists()


def test_a_checkpoint_is_never_unpickled(cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    run = train(*TINY)
    for name in ("best", "last"):
        torch.save({"state_dict": Payload()}, run.path / f"checkpoints/{name}.ckpt")
    for command in (["evaluate", run.path], ["resume", run.path, "--trust"], [f"init={run.path}"]):
        assert "more than tensors and plain values" in cli(*command)[2]
    assert not Path("ran").exists()


def test_a_resume_does_not_write_through_a_link(cli):
    run = train(*TINY)
    (run.path / "train.log").unlink()
    (run.path / "train.log").symlink_to(write("mine.txt", "untouched").absolute())
    assert cli("resume", run.path, "epochs=3")[0] == 1
    assert Path("mine.txt").read_text() == "untouched"
