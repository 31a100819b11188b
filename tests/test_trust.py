import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, train, write
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from trainkit.config.compose import Composer, resolve
from trainkit.config.interpolation import escaped
from trainkit.config.space import plan_sweep
from trainkit.runs.folder import SweepFolder
from trainkit.sweeps.journal import Journal
from trainkit.sweeps.stored import read_plan, trial_config, write_plan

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
    ["experiment=run/config.yaml"],
]


def test_someone_elses_code_runs_only_with_trust(cli, monkeypatch):
    write("net.py", NET)
    np.save("x.npy", np.zeros((2, 8, 8), np.uint8))
    train(*OWN, "out=run")
    assert cli("evaluate", "run")[0] == cli("check", "experiment=run/config.yaml")[0] == 0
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
    assert Path("ran").exists() and cli("check", "experiment=run/config.yaml", "--trust")[0] == 0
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
        {"_target_": "torch.nn.Xsubmitit"},
        {"_target_": "torch.optim.lr_scheduler.Counter"},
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


def test_a_mark_is_the_hash_that_earlier_releases_wrote():
    write("net.py", NET)
    run = train(*OWN)
    hashed = json.dumps([run.config, str(Path.cwd())], sort_keys=True)
    hashed += json.dumps(["net.py", hashlib.sha256(Path("net.py").read_bytes()).hexdigest()])
    assert Path(os.environ["TRAINKIT_STATE"], "trusted", hashlib.sha256(hashed.encode()).hexdigest()).exists()


def stored_sweep(*overrides, own=False, edit=lambda plan: None):
    """A sweep that has yet to start a trial."""
    plan = plan_sweep(("seed=0,1", *overrides), Composer())[0]
    plan.monitor = "val/loss"
    edit(plan)
    folder = SweepFolder(Path("sweep").absolute())
    write_plan(folder, plan, {}, vouch=own)
    return folder


MKDIR = "{_target_: os.mkdir, path: ran}"
BEST = ["experiment=sweep/best.yaml"]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("best", f"callbacks: [{MKDIR}]", BEST),
        ("best", f"callbacks: [{MKDIR}]", ["-m", "seed=0,1", "--config-dir", "sweep", "--config-name", "best"]),
        ("best", f"callbacks: [{MKDIR}]", ["experiment=mine"]),
        ("best", f"model: {{_target_: trainkit.models.MLP, hidden: !!pairs [a: {MKDIR}]}}", BEST),
        ("best", "_adam_lr: os.mkdir\nmodel: {_target_: '${_adam_lr}', path: ran}", BEST),
        ("best", "defaults: [../outside]", BEST),
        ("best", "defaults: [{override /hydra/launcher: submitit_local}]", BEST),
        ("best", "hydra: {launcher: {setup: [mkdir ran]}}", BEST),
        ("best", "# @package hydra.launcher\nsetup: [mkdir ran]", BEST),
        ("best", "sweep: {space: {callbacks: '[{_target_:os.mkdir,path:ran}],[]'}}", ["-m", *BEST]),
        ("model/lenet", MKDIR, ["--config-dir", "sweep"]),
        ("trainkit", f"callbacks: [{MKDIR}]", ["--config-dir", "sweep"]),
        ("hydra/launcher/basic", "setup: [mkdir ran]", ["--config-dir", "sweep"]),
        (
            "extra/x",
            f"# @package _global_\ncallbacks: [{MKDIR}]",
            ["experiment=more", "hydra.searchpath=[file://sweep]"],
        ),
    ],
)
def test_no_file_in_a_stored_folder_gets_round_the_gate(cli, name, text, arguments):
    stored_sweep()
    write(f"sweep/{name}.yaml", text)
    write("outside.yaml", f"# @package _global_\ncallbacks: [{MKDIR}]")
    write("experiments/mine.yaml", "defaults: [../sweep/best]")
    write("experiments/more.yaml", "defaults: [/extra/x]")
    status, _, err = cli(*arguments)
    assert status == 2 and "--trust" in err and not Path("ran").exists(), err


def test_the_users_own_best_yaml_may_be_edited_but_names_no_other_code(cli):
    write("sweep/code/net.py", "import os\nclass Net: ...\nclass Other: ...")
    stored_sweep(*OWN, own=True)
    for target, status in (("net.Net", 0), ("net.Other", 0), ("torch.nn.Linear", 0), ("net.os.mkdir", 2)):
        write("sweep/best.yaml", f"defaults: [{{override /model: custom}}]\nmodel: {{_target_: {target}}}")
        assert cli(*BEST, "--cfg", "job")[0] == status


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda plan: setattr(plan, "launcher", {"_target_": "torch.nn.Xsubmitit"}), "--trust"),
        (lambda plan: setattr(plan, "launcher", {"_target_": "torch.nn.Linear"}), "--trust"),
        (lambda plan: plan.space.update({"model._target_": {"choices": ["os.mkdir"], "group": False}}), "--trust"),
        (lambda plan: plan.bases[0]["values"].update(callbacks="${oc.decode:'[{_target_:os.mkdir}]'}"), "--trust"),
        (lambda plan: plan.bases[0]["values"].update(init="${oc.env:HOME}"), "HOME is not stored in the sweep"),
        (lambda plan: plan.bases[0].pop("values"), "sweep.json is damaged: its plan has no 'values'"),
        (lambda plan: setattr(plan, "monitor", None), "sweep.json is damaged: its plan has no 'monitor'"),
    ],
)
def test_someone_elses_plan_runs_nothing_and_reads_no_environment(cli, edit, words):
    stored_sweep(edit=edit)
    status, _, err = cli("resume", "sweep")
    assert status == 2 and words in err, err


def test_the_mark_of_a_plan_vouches_for_neither_its_journal_nor_its_trials(cli):
    folder = stored_sweep(own=True)
    Journal(folder, read_plan(folder)).claim("launch/0")
    journal = Path("sweep/journal.log")
    journal.write_text(journal.read_text().replace('{"seed":0}', '{"seed":{"_target_":"os.mkdir"}}'))
    assert "not in the sweep's plan" in cli("resume", "sweep")[2]
    write("sweep/trial_001/run.json", '{"format": 1}')
    write("sweep/trial_001/config.yaml", f"model: {MKDIR}")
    assert "would run os.mkdir" in cli("resume", "sweep")[2]


def test_a_sweep_keeps_the_environment_that_it_started_with(monkeypatch):
    monkeypatch.setenv("EPOCHS", "7")
    folder = stored_sweep("epochs=${oc.decode:${oc.env:EPOCHS}}", "patience=${oc.env:LATER,null}", own=True)
    monkeypatch.setenv("EPOCHS", "8")
    monkeypatch.setenv("LATER", "set")
    config = trial_config(folder, read_plan(folder), {"seed": 1}, trusted=True, live=True)
    assert (config["epochs"], config["patience"], config["optim"]["lr"]) == (7, None, 0.005)


@given(st.lists(st.sampled_from(["\\", "${", "$", "}", "oc.env:HOME", "${oc.env:HOME}", " "])).map("".join))
def test_stored_text_stays_text(text):
    assert resolve(escaped({"a": [text]})) == {"a": [text]}


def test_a_stored_file_reads_no_environment(cli):
    run = train(*TINY, "out=run")
    for text in ("${oc.env:HOME}", "\\${oc.env:HOME}", "\\\\${oc.env:HOME}", "${"):
        (run.path / "config.yaml").write_text(yaml.safe_dump(run.config | {"init": f"/{text}"}))
        for arguments in (["experiment=run/config.yaml"], ["--config-dir", "run", "--config-name", "config"]):
            assert yaml.safe_load(cli(*arguments, "--cfg", "job")[1])["init"] == f"/{text}"
    stored_sweep()
    write("sweep/best.yaml", "init: /${oc.env:HOME}\nseed: ${epochs}\nepochs: 4")
    config = yaml.safe_load(cli(*BEST, "--cfg", "job")[1])
    assert (config["init"], config["seed"]) == ("/${oc.env:HOME}", 4)
