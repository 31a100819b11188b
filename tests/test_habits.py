"""What researchers reach for: metrics, freezing, groups, averaging, budgets, profiles, loggers and callbacks."""

import copy
import inspect
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import yaml
from helpers import (
    NOISY,
    TINY,
    assert_identical,
    assert_resumes,
    customers,
    plain_loop,
    refused,
    scalars,
    train,
    weights,
    write,
)

import trainkit


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_metrics_are_torchmetrics_objects_or_functions_and_can_be_monitored():
    write("own.py", "def hits(output, target, k):\n    return (output.topk(k).indices == target[:, None]).any(1)")
    macro = "{_target_:torchmetrics.F1Score,task:multiclass,num_classes:10,average:macro}"
    mine = "metrics={five:{_target_:own.hits,k:5},macro:" + macro + "}"
    assert "monitor_mode=max" in refused(*TINY, mine, "monitor=val/five")
    assert "must give one number" in refused(*TINY, mine, "metrics.macro.average=none")
    assert "Did you mean 'val/macro'" in refused(*TINY, mine, "monitor=val/marco")
    run = train(*TINY, mine, "monitor=val/macro", "batch_size=4", "trainer.limit_train_batches=60")
    for split in ("val", "test"):
        found = [run.metrics[f"{split}/{name}"] for name in ("five", "macro", "top5", "f1")]
        assert found[:2] == pytest.approx(found[2:])
    assert run.metrics["best_epoch"] == 2 and run.evaluate()["test/macro"] == run.metrics["test/macro"]
    assert train(*TINY, "monitor=val/loss", "monitor_mode=max").metrics["best_epoch"] == 1


def test_a_binary_metric_gets_the_second_classs_probability():
    customers().to_csv("t.csv", index=False)
    job = "data=table", "data.path=t.csv", "data.target=churn", "epochs=1"
    run = train(*job, "metrics.area={_target_:torchmetrics.AUROC,task:binary}")
    assert run.metrics["test/area"] == pytest.approx(run.metrics["test/auroc"])


def test_frozen_parameters_and_their_statistics_stay_as_they_were():
    assert "'backbone.*' (freeze) matches no parameter" in refused(*NOISY, "freeze=[backbone.*]")
    assert "nothing to train" in refused(*NOISY, "freeze=*")
    first = train(*NOISY, "epochs=1")
    run = assert_resumes(5, *NOISY, "epochs=1", f"init={first.path}", "freeze=[1.*,2]", "optim=adamw")
    changed = {name for name, value in weights(run).items() if not torch.equal(value, weights(first, "best")[name])}
    assert changed == {"5.weight", "5.bias"}


def test_groups_have_their_own_settings_and_the_first_match_wins():
    def by_hand(model):
        groups = [{"params": [model.dense1.bias, model.dense2.bias], "weight_decay": 0}]
        groups += [{"params": [model.dense1.weight], "lr": 1e-4}, {"params": [model.dense2.weight]}]
        return torch.optim.AdamW(groups, 0.005, weight_decay=0.5)

    job = *TINY, "optim=adamw", "optim.weight_decay=0.5", "precision=64"
    groups = "optim.groups=[{match:*.bias,weight_decay:0},{match:dense1,lr:1e-4}]"
    assert "Did you mean 'weight_decay'" in refused(*job, groups.replace("weight_decay", "weight_decy"))
    assert "matches no parameter" in refused(*job, groups.replace("dense1", "conv"))
    run = assert_resumes(30, *job, groups)
    torch.testing.assert_close(weights(run), plain_loop(job, cross_entropy, by_hand))
    assert max(value for _, value in scalars(run, "train/lr")) == pytest.approx(0.005, rel=0.01)


def test_the_average_is_what_is_scored_and_kept_and_it_leaves_training_alone():
    job, seen = (*NOISY, "epochs=1", "batch_size=200", "precision=64"), []

    def watching(model, batch):
        seen.append(copy.deepcopy(model.state_dict()))
        return cross_entropy(model, batch)

    last = plain_loop(job, watching)
    run = assert_resumes(3, *job, "ema=0.7")
    torch.testing.assert_close(weights(run), last)
    shares = 0.7 ** torch.arange(7, -1, -1, dtype=torch.float64)
    for name in ("1.weight", "2.running_mean"):
        steps = torch.stack([each[name] for each in [*seen[1:], last]])
        torch.testing.assert_close(run.model.state_dict()[name], torch.tensordot(shares, steps, 1) / shares.sum())
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"]


def test_vars_feed_interpolations_and_label_runs(cli):
    runs = [train(*TINY, f"vars.width={width}", "model.hidden=${vars.width}", "epochs=1") for width in (3, 5)]
    assert [run.model.dense1.out_features for run in runs] == [3, 5] and "vars.width" in cli("runs")[1]


def test_a_budget_in_steps_outlasts_the_default_epochs_and_can_be_raised():
    job = "model=slnn", "data.size=8", "batch_size=800", "schedule=constant"
    run = train(*job, "trainer.max_steps=45")
    assert (run.metrics["step"], run.config["epochs"]) == (45, 23)
    assert train(*job, "trainer.max_steps=45", "epochs=3").metrics["step"] == 6
    raised = trainkit.resume(run.path, "trainer.max_steps=48", quiet=True)
    assert (raised.metrics["step"], raised.metrics["train/loss"] < 0.5) == (48, True)


def test_one_batch_is_overfitted():
    run = assert_resumes(20, *TINY, "trainer.overfit_batches=1", "epochs=60", "optim.lr=0.03", "batch_size=16")
    assert run.metrics["step"] == 60 and run.metrics["train/loss"] < 0.01 and "val/loss" not in run.metrics


def test_a_profile_and_other_loggers_get_their_due(cli):
    logger = "trainer.logger={_target_:pytorch_lightning.loggers.CSVLogger,save_dir:logs}"
    status, _, err = cli(*TINY, "trainer.profiler=simple", logger, "out=run")
    assert status == 0 and "profile: run/fit-profile.txt" in err
    assert "run_training_batch" in Path("run/fit-profile.txt").read_text()
    logs = Path("logs/lightning_logs/version_0")
    assert yaml.safe_load((logs / "hparams.yaml").read_text())["optim.lr"] == 0.005
    assert pd.read_csv(logs / "metrics.csv")["test/accuracy"].dropna().tolist() == [
        pytest.approx(trainkit.load("run").metrics["test/accuracy"])
    ]


def test_lr_find_suggests_a_rate_that_trains_and_writes_no_run(cli):
    status, out, _ = cli("lr-find", *TINY, "optim=sgd")
    assert status == 0 and [path.name for path in Path("outputs").iterdir()] == ["lr-find.png"]
    found = [
        train(*TINY, "optim=sgd", rate).metrics["val/loss"] for rate in (out.strip(), "optim.lr=1e-3", "optim.lr=30")
    ]
    assert found[0] < 0.4 and found[0] == min(found)


STOCK = [name for name in pl.callbacks.__all__ if inspect.isclass(getattr(pl.callbacks, name))]
ARGUMENTS = {
    "EarlyStopping": "monitor:val/loss",
    "GradientAccumulationScheduler": "scheduling:{_target_:own.every}",
    "ModelPruning": "pruning_fn:l1_unstructured",
    "OnExceptionCheckpoint": "dirpath:.",
    "StochasticWeightAveraging": "swa_lrs:0.01",
    "ThroughputMonitor": "batch_size_fn:{_target_:own.rows,_partial_:true}",
    "Timer": "duration:{hours:1}",
}
INSTEAD = dict.fromkeys(["WeightAveraging", "EMAWeightAveraging", "StochasticWeightAveraging"], "ema=")
INSTEAD |= dict.fromkeys(["BaseFinetuning", "BackboneFinetuning"], "optim.groups")
INSTEAD |= {"LearningRateFinder": "lr-find", "BatchSizeFinder": "batch_size", "BasePredictionWriter": "predict"}
INSTEAD |= {"GradientAccumulationScheduler": "accumulate", "ModelPruning": "run.model"}
INSTEAD |= {"OnExceptionCheckpoint": "save_every", "SpikeDetection": "clip_norm"}


@pytest.mark.parametrize("name", STOCK)
def test_each_of_lightnings_callbacks_works_or_is_refused_with_trainkits_way(name):
    write("own.py", "def rows(batch):\n    return len(batch[0])\n\ndef every():\n    return {0: 2}")
    job = *TINY, "batch_size=500"
    node = ",".join(filter(None, [f"_target_:pytorch_lightning.callbacks.{name}", ARGUMENTS.get(name)]))
    callback = f"callbacks=[{{{node}}}]"
    if name in INSTEAD:
        assert INSTEAD[name] in refused(*job, callback)
    else:
        assert_identical(
            assert_resumes(4, *job, callback), train(*job, "callbacks=[{_target_:pytorch_lightning.Callback}]")
        )


def test_trainkits_module_is_an_ordinary_one():
    write(
        "own.py",
        """
        import copy, torch, pytorch_lightning as pl

        class Twin(pl.Callback):
            def on_train_batch_end(self, trainer, module, outputs, batch, index):
                twin = copy.deepcopy(module)
                assert twin.model is not module.model
                self.log("gap", (twin(batch[0]) - module.model(batch[0])).abs().max() + 1, on_step=False, on_epoch=True)
        """,
    )
    run = train(*TINY, "batch_size=500", "callbacks=[{_target_:own.Twin}]")
    assert [value for _, value in scalars(run, "gap")] == [1, 1]
