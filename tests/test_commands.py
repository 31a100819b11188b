import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from chains import needs_kernels
from helpers import REPO, TINY, customers, metrics, train, write

from trainkit.commands import COMMANDS
from trainkit.commands.completion import complete


def pasted(err):
    """The arguments of each command that trainkit has offered."""
    lines = [shlex.split(line) for line in err.partition("next:")[2].splitlines() if line.strip()]
    return [words[1:] if words[0] == "trainkit" else words[3:] for words in lines]


def test_every_printed_command_works_when_pasted_back(cli):
    customers().to_csv("my table (1).csv", index=False)
    err = cli("data=table", "data.path=my table (1).csv", "data.target=churn", "epochs=1", "out=my runs/it's")[2]
    offered = pasted(err)
    assert [words[0] for words in offered] == ["board", "evaluate", "explain", "predict", "export"]
    assert Path(offered[0][1]).is_dir() and [cli(*words)[0] for words in offered[1:]] == [0] * 4
    assert len(Path("my runs/it's/predictions.csv").read_text().splitlines()) == 301


def test_init_writes_a_project_that_trains_and_overwrites_nothing(cli):
    status, out, err = cli("init")
    assert (status, out.split()) == (0, ["experiments/my_net.yaml", "my_net.py"])
    check, training = pasted(err)
    assert "one batch went forward" in cli(*check)[1] and not Path("outputs").exists()
    assert cli(*training, "epochs=5", "out=run")[0] == 0 and metrics("run")["test/accuracy"] > 0.9
    assert [cli("init", *name)[0] for name in ([], ["torch"], ["a-b"])] == [2, 2, 2]


def test_runs_shows_what_differs(cli):
    for rate in (0.01, 0.02):
        last = train(*TINY, f"optim.lr={rate}", f"out=outputs/{rate}")
    write("outputs/broken/run.json", "{")
    _, out, err = cli("runs")
    header, _, row = (line.split() for line in out.splitlines())
    scores = ["train/loss", "val/accuracy", "val/f1", "val/loss", "test/accuracy", "test/f1"]
    assert header == ["run", "status", "epoch", "optim.lr", *scores]
    assert row[:4] == ["outputs/0.02", "finished", "2", "0.02"] and "broken" in err
    assert float(row[-2]) == pytest.approx(last.metrics["test/accuracy"], abs=1e-4)


def test_a_wrong_command_line_is_a_short_mistake(cli):
    for words, advice in (
        (["predikt"], "Did you mean 'predict'?"),
        (["predict", "nowhere", "x.csv"], "it does not exist"),
        (["predict"], "--help"),
        (["epochs", "=", "3"], "no spaces around"),
        (["--epochs", "3"], "KEY=VALUE"),
        (["board"], "Train a run first"),
    ):
        status, out, err = cli(*words)
        assert (status, out) == (2, "") and advice in err
    assert all(command in cli("--help")[1] for command in COMMANDS)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainkit pre", ["precision=", "predict"]),
        ("trainkit model=le", ["model=lenet"]),
        ("trainkit -m optim=adam,s", ["optim=adam,sgd"]),
        ("trainkit optim=sgd optim.m", ["optim.momentum="]),
        ("trainkit check data=table data.ta", ["data.target=", "data.task="]),
        ("trainkit fast=", ["fast=false", "fast=true"]),
        ("trainkit resume run ep", ["epochs="]),
        ("trainkit predict ", []),
    ],
)
def test_completion(line, expected):
    assert complete(line) == expected


def test_completion_in_a_real_bash():
    script = (
        'eval "$(trainkit completion bash)"; COMP_LINE="trainkit model=res" COMP_POINT=18; _trainkit; echo $COMPREPLY'
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", f"COMP_WORDBREAKS=' ='; {script}"], env=env, capture_output=True, text=True)
    assert done.stdout == "resnet\n"


def test_the_quick_import_leaves_scipy_and_transformers_whole():
    code = """
import sys
from trainkit import startup
startup.own_the_process()
with startup.slow_imports(lightning=True):
    assert not {"scipy.signal", "transformers"} & set(sys.modules)
import scipy.signal
if bert := sys.modules.get("torchmetrics.functional.text.bert"):
    assert bert.AutoTokenizer.from_pretrained.__self__ is sys.modules["transformers"].AutoTokenizer
print(scipy.signal.convolve([1, 2], [3]).tolist())
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[3, 6]\n"


@needs_kernels
@pytest.mark.spawns
def test_a_compiled_run_never_imports_dynamo_and_leaves_it_whole():
    code = f"""
import sys, trainkit
from trainkit import startup
startup.own_the_process()
trainkit.train(*{TINY}, "device=cpu", quiet=True)
assert "torch._dynamo" not in sys.modules
import torch._dynamo.config
print(torch._dynamo.disable(lambda: 7)())
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "7\n"


def test_a_built_wheel_trains_anywhere_and_finds_the_users_files():
    for name in ("trainkit", "configs", "experiments"):
        shutil.copytree(REPO / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPO / name, "source")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd="source", check=True)
    zipfile.ZipFile(next(Path("source/dist").glob("*.whl"))).extractall("site")
    write("project/experiments/mine.yaml", "defaults: [lenet_sgd]\nepochs: 1")
    env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    command = [sys.executable, "-m", "trainkit", "experiment=mine"]
    info = subprocess.run([*command, "--info"], cwd="project", env=env, capture_output=True, text=True).stdout
    assert "site/trainkit/experiments/lenet_sgd.yaml" in info
    subprocess.run([*command, "out=run", "-q"], cwd="project", env=env, check=True)
    assert metrics("project/run")["step"] == 180
