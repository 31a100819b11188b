import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import REPO, TINY, assert_identical, refused, train, write
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from trainkit.config import targets
from trainkit.config.compose import compose
from trainkit.config.overrides import parse
from trainkit.config.rules import RULES
from trainkit.config.sources import root_values, shipped
from trainkit.config.tree import COMPONENTS, flatten


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optim.lrr=1", "unknown key 'optim.lrr' (command line). Did you mean 'optim.lr'?"),
        ("+optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("+sed=3", "Did you mean 'seed'?"),
        ("++epoch=3", "Did you mean 'epochs'?"),
        ("lr=0.1", "Did you mean 'optim.lr'?"),
        ("optimizer=sgd", "Did you mean 'optim'?"),
        ("modle.out_features=3", "Did you mean 'model.out_features'?"),
        ("data.augment.flips=true", "Did you mean 'data.augment.flip'?"),
        ("model=lenett", "Did you mean 'lenet'?"),
        ("device=cuda", "Did you mean 'gpu'?"),
        ("experiment=lenet_fashon", "Did you mean 'lenet_fashion'?"),
        ("epochs=0", "'epochs' must be a whole number from 1 up, not 0"),
        ("epochs=2.5", "not 2.5"),
        ("epochs=true", "not true"),
        ("batch_size=ful", "Did you mean 'full'?"),
        ("precision=8", "one of 32, 64, bf16, 16"),
        ("optim.lr=-1", "a number above 0"),
        ("optim.lr=nan", "a number above 0"),
        ("optim.lr=fast", "not 'fast'"),
        ("ckpt_path=last.ckpt", "Use `trainkit resume RUN` instead"),
        ("trainer=gpu", "set device and device.count"),
        ("trainer._target_=lightning.Trainer", "Remove 'trainer._target_'"),
        ("monitor=val_loss", "Did you mean 'val/loss'?"),
        ("monitor=test/loss", "a val/ or train/ metric"),
        ("monitor=val/rmse", "does not suit this run"),
        ("data=curve monitor=val/loss", "needs a validation split"),
        ("trainer.max_epochs=3", "Use epochs instead"),
        ("+trainer.gradient_clip_val=1", "Use clip_norm or clip_value instead"),
        ("trainer.max_step=3", "Did you mean 'max_steps'?"),
        ("trainer.limit_train_batches=1.5", "trainer:"),
        ("trainer.limit_train_batches=0", "leaves none of the 23 batches"),
        ("trainer.limit_train_batches=0.01", "leaves none of the 23 batches"),
        ("trainer.limit_val_batches=0.1", "leaves none of the 3 batches"),
        ("trainer.max_steps=0", "nothing to train"),
        ("trainer.val_check_interval=24", "more than an epoch's 23 steps"),
        ("+optim.amsgard=true", "torch.optim.Adam takes no 'amsgard'"),
        ("optim.amsgrad=true", "write +optim.amsgrad"),
        ("optim=sgd optim.nesterov=true optim.momentum=0", "Nesterov momentum requires"),
        ("data=table", "'data.path' is required"),
        ("model=custom", "'model._target_' is required"),
        ("model=custom model._target_=nowhere.Net", "there is no nowhere.py here"),
        ("model=custom model._target_=torch.nn.Linaer", "Did you mean 'Linear'?"),
        ("model.out_features=3", "Set model.out_features=10"),
        ("loss=mse model.out_features=1", "model gives (3, 1), but loss 'mse' needs"),
        ("data=curve model=lenet", "it needs images"),
        ("data=curve loss=cross_entropy", "needs classes"),
        ("data=curve data.function=sine", "Did you mean 'sin'?"),
        ("data=curve data.augment=flip", "works on images"),
        ("loss.weight=[1,2]", "needs 10 numbers"),
        ("data.val_size=0.6 data.test_size=0.5", "no rows to train on"),
        ("optim=lbfgs precision=16", "cannot with precision=16"),
        ("optim=lbfgs device.count=2", "cannot with several devices"),
        ("device.nodes=2", "needs a launcher"),
        ("optim.lr=1,2", "Add -m"),
        ("sweep=tpe", "Add -m"),
        ("hydra.run.dir=x", "Set out=FOLDER"),
        ("~epochs", "cannot be removed"),
        ("epochs", "is not KEY=VALUE"),
        ("seed=${nowhere}", "nowhere"),
        ("callbacks=[{_target_:torch.nn.ReLU}]", "must subclass"),
        ("model=sequential model.layers=[{_target_:torch.nn.Linear}]", "Put torch.nn.Flatten before it"),
        ("model=sequential model.layers=[{_target_:torch.nn.Conv2d,kernel:3}]", "Did you mean 'kernel_size'?"),
    ],
)
def test_a_mistake_is_named_before_training(overrides, words):
    assert words in refused(*overrides.split())


def test_each_stage_reports_all_of_its_errors(cli):
    status, out, err = cli("optim.lrr=1", "+sed=3", "epochs=0", "model=lent")
    assert (status, out, [line[:6] for line in err.splitlines()]) == (2, "", ["error:"] * 4)
    status, _, err = cli("+optim.amsgard=true", "+loss.ignore=1", "trainer.max_step=1")
    assert (status, len(err.splitlines())) == (2, 3)


def test_a_typo_in_a_file_names_the_file():
    write("experiments/mine.yaml", "epohcs: 3\noptim:\n  lrr: 0.1\nseed: abc\n")
    message = refused("experiment=mine")
    assert message.count("(experiments/mine.yaml)") == 3
    assert "'epochs'?" in message and "'optim.lr'?" in message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"epochs: 3\nepochs: 4\n", "line 2: 'epochs' is set twice"),
        (b"optim:\n\tlr: 1\n", "not tabs"),
        (b"epochs:3\n", "a space after its colon"),
        ("# \xe9\nepochs: 3".encode("cp1252"), "Save it as UTF-8"),
        (b"defaults:\n  - override /model: lent\n", "Did you mean 'lenet'?"),
        (b"a: &a [*a]", "refers to itself"),
        (b"a0: &a0 [1,1]\n" + b"".join(b"a%d: &a%d [*a%d,*a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)), "values"),
        (b"a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_refused(content, words):
    Path("bad.yaml").write_bytes(content)
    assert words in refused("experiment=bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_in_yaml_stay_as_written(encoding):
    text = "data:\r\n  path: 2020\r\n  target: no\r\n  ignore: [010, 1.10, on, °C]\r\nfast: no\r\noptim: {lr: 1e-2}\r\n"
    Path("mine.yml").write_bytes(("defaults:\r\n- override /data: table\r\n" + text).encode(encoding))
    config = compose(["experiment=mine.yml"])
    assert (config["data"]["target"], config["data"]["ignore"]) == ("no", ["010", "1.10", "on", "°C"])
    assert (config["fast"], config["optim"]["lr"]) == (False, 0.01)


@given(st.text(st.characters(exclude_categories=["C"], exclude_characters="$\\"), min_size=1))
def test_any_column_name_works_as_the_shell_delivers_it(name):
    name = f"x{name}"
    assert parse(f"data.target={name}").value == name


def test_lists_and_paths_on_the_command_line():
    data = compose(
        ["data=table", "data.path=~/é (1),a=b.csv", "data.target=CO(GT)", "data.ignore=[PT08.S1(CO), 'a,b']",
         "data.missing=[-200]", "data.types.a.b=date"]
    )["data"]  # fmt: skip
    assert data["path"] == str(Path.home() / "é (1),a=b.csv")
    assert (data["ignore"], data["missing"], data["types"]) == (["PT08.S1(CO)", "a,b"], ["-200"], {"a.b": "date"})


def test_own_files_are_found_and_shadow_nothing_by_accident():
    write("configs/config.yaml", "epochs: 99")
    write("configs/optim/slow.yaml", "defaults: [sgd]\nlr: 0.001")
    write("experiments/mine.yaml", "model: slnn\noptim: slow\nepochs: 7\nseed: ${epochs}")
    config = compose(["+experiment=mine"])
    assert (config["epochs"], config["seed"], config["optim"]["lr"], config["optim"]["momentum"]) == (7, 7, 0.001, 0.9)
    assert config["model"]["_target_"].endswith("SLNN")
    assert compose(["experiment=mine", "model=mlp", "epochs=2"])["model"]["hidden"]
    assert compose([])["epochs"] == 30


def test_a_primary_config_need_only_say_what_differs(cli):
    write("conf/mine.yaml", "epochs: 4")
    write("conf/full.yaml", "defaults: [trainkit, {override model: mlp}, _self_]\nepochs: 5")
    write("conf/usual.yaml", "defaults: [_self_, {model: mlp}, {data: digits}]\nepochs: 6")
    for name, arguments, epochs in (("mine", ["model=mlp"], 4), ("full", [], 5), ("usual", [], 6)):
        config = yaml.safe_load(cli("--config-dir", "conf", "--config-name", name, *arguments, "--cfg", "job")[1])
        assert (config["epochs"], config["model"]["_target_"]) == (epochs, "trainkit.models.MLP")


def test_a_target_over_a_shipped_option_leaves_its_arguments_behind():
    config = compose(["optim._target_=torch.optim.Adagrad", "optim.eps=0.1", "model._target_=net.Net", "model.depth=2"])
    assert config["optim"] == {"_target_": "torch.optim.Adagrad", "groups": [], "lr": 0.005, "eps": 0.1}
    assert config["model"] == {"_target_": "net.Net", "depth": 2}


def test_the_data_sets_the_defaults(cli):
    config = yaml.safe_load(cli("data=cifar10", "--cfg", "job")[1])
    assert (config["model"]["_target_"], config["epochs"], config["optim"]["lr"]) == (
        "trainkit.models.ResNet",
        30,
        0.005,
    )
    assert cli("--cfg", "job", "-p", "optim.lr", "optim=sgd")[1] == "0.03\n"
    assert "data/curve.yaml" in cli("--info", "data=curve")[1]


def test_a_stored_config_repeats_its_run():
    first = train(*TINY, "seed=3", "out=first")
    again = trainkit.train(config_dir="first", config_name="config", quiet=True)
    assert again.path != first.path
    assert_identical(first, again)
    other = trainkit.train("optim=sgd", "epochs=1", config_dir="first", config_name="config", quiet=True)
    assert (other.config["optim"]["momentum"], other.config["seed"], other.metrics["epoch"]) == (0.9, 3, 1)


@pytest.mark.parametrize("arguments", [["--help"], ["--cfg", "job"], ["optim.lrr=1"], ["runs"], ["-m", "epoch=1,2"]])
def test_quick_answers_import_no_torch(arguments):
    code = f"import sys, trainkit.cli; trainkit.cli.run({arguments}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "file", sorted(REPO.glob("configs/*/*.yaml")), ids=lambda file: f"{file.parent.name}/{file.stem}"
)
def test_every_shipped_option_has_rules_and_lists_its_arguments(file):
    group, node = file.parent.name, shipped(file.parent.name)[file.stem]
    assert {f"{group}.{key}" for key in node if key != "_target_"} <= set(RULES)
    if group in COMPONENTS and node["_target_"].startswith("trainkit."):
        given = {
            "splitter",
            "purpose",
            "in_shape",
            "quantiles",
            "seen_levels",
            "prior_scores",
            "media_width",
            "media_towers",
            "optimizer",
            "total_steps",
            "epochs",
        }
        taken = set(targets.parameters(targets.locate(node["_target_"], "test"))) - given
        assert taken == set(node) - {
            "_target_",
            "task",
            "scale_target",
            "image",
            "text",
            "finetune",
            *root_values()["data"],
        }
        # A model also works in any script, so it has defaults of its own. With no `features`, it takes any input.
        own = inspect.signature(targets.locate(node["_target_"], "test")).parameters
        for key in (key for key in taken - {"features"} if node[key] and own[key].default is not own[key].empty):
            assert node[key] == (list(own[key].default) if isinstance(own[key].default, tuple) else own[key].default)


def test_every_top_level_key_has_a_rule():
    assert set(flatten(root_values())) <= set(RULES)


def test_a_users_data_file_with_a_shipped_name_has_none_of_that_ones_choices():
    write("configs/data/mnist.yaml", "_target_: mine.Data")
    assert not {"loss", "model"} & compose(["data=mnist"]).chosen()
