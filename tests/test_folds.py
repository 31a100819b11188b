"""Ensembles: their folds, their training, and their answers."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import REPO, TINY, assert_identical, assert_resumes, build, customers, refused, train, weights, write
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import trainkit
from trainkit.config.compose import compose
from trainkit.data.folds import deal
from trainkit.jobs.saving import state_of
from trainkit.runs import checkpoints

TABLE = ("data=table", "data.path=t.csv", "epochs=4", "model.hidden=[16]")
CHURN, SPEND = (*TABLE, "data.target=churn"), (*TABLE, "data.target=spend")


@pytest.fixture(autouse=True)
def frame():
    customers(230).to_csv("t.csv", index=False)
    return customers(230)


def rows_of(run):
    with np.load(run.path / "splits.npz") as archive:
        return dict(archive)


def folds_of(run):
    return [rows for name, rows in rows_of(run).items() if name.startswith("fold_")]


def model_inputs(run, frame):
    return run.preprocess(torch.from_numpy(run._trained._read(frame, [], labelled=False).x))


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(1, 6), st.sampled_from([1, 1, 3, 12]))
def test_folds_share_out_every_row_once_with_whole_groups_and_even_classes(seed, count, classes, largest):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, largest + 1, random.integers(count + 1, 150))
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = random.choice(classes, len(sizes), p=random.dirichlet(np.ones(classes)))[groups]
    rows = np.flatnonzero(groups > 0)
    folds = list(deal(rows, count, labels, groups, seed).values())
    assert np.array_equal(np.sort(np.concatenate(folds)), rows)
    assert sum(len(set(groups[fold])) for fold in folds) == len(sizes) - 1
    assert len(folds) == count and 0 < len(folds[0]) == min(map(len, folds))
    by_class = np.array([np.bincount(labels[fold], minlength=classes) for fold in folds])
    assert np.ptp(by_class, axis=0).max() <= largest
    assert largest > 1 or len(folds[-1]) - len(folds[0]) <= 1


def test_scores_are_out_of_fold_and_answers_are_the_members_average(frame, cli):
    run, alone = train(*CHURN, "folds=3"), train(*CHURN, "folds=1")
    rows, folds, y = rows_of(run), folds_of(run), (frame.churn == "Yes").to_numpy()
    assert np.array_equal(rows["test"], rows_of(alone)["test"])
    assert sorted([*np.concatenate(folds), *rows["test"]]) == list(range(230))
    with torch.no_grad():
        x = model_inputs(run, frame)
        each = torch.stack([member(x).softmax(1) for member in run.model.members])
        torch.testing.assert_close(run.model(x), each.mean(0).log())
        assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(run.model)))(x), run.model(x))
    np.testing.assert_allclose(run.probabilities(frame), each.mean(0), atol=1e-6)
    own = [each[member, fold.astype(int), 1].numpy() for member, fold in enumerate(folds)]
    assert run.metrics["val/auroc"] == pytest.approx(roc_auc_score(y[np.concatenate(folds)], np.concatenate(own)))
    losses = [log_loss(y[fold], said) for fold, said in zip(folds, own)]
    assert run.metrics["val/loss"] == pytest.approx(np.average(losses, weights=list(map(len, folds))), rel=1e-5)
    assert run.metrics["val_std/loss"] == pytest.approx(np.std(losses, ddof=1), rel=1e-3)
    assert run.metrics["test/loss"] == pytest.approx(log_loss(y[rows["test"]], each.mean(0)[rows["test"].astype(int)]))
    assert run.evaluate() == {name: value for name, value in run.metrics.items() if name.startswith("test/")}
    status, out, err = cli(*CHURN, "device=cpu")
    assert status == 0 and "± folds" in out and "8 members" in err and "196 in folds, 34 test" in err


def test_with_no_test_split_evaluate_is_out_of_fold_too():
    run = train(*SPEND, "folds=3", "data.test_size=0")
    assert run.evaluate() == pytest.approx({k: v for k, v in run.metrics.items() if k.startswith("val/")})


@pytest.mark.parametrize("fast", ["true", "false"])
def test_each_member_is_a_plain_loop_on_its_own_rows_with_its_own_scaling_and_best_epoch(fast, frame):
    # 195 rows in four folds: one member has 147 to train on, and so one step more than the others.
    job = *SPEND, "folds=4", "batch_size=73", "data.test_size=0.152", "model.dropout=0", "precision=64", f"fast={fast}"
    job += "ema=null", "optim=adam", "optim.lr=0.03", "schedule=constant", "epochs=14"
    run, members = train(*job), build(compose([*job, "device=cpu"])).members
    assert [len(member.batches().steps) for member in members] == [3, 2, 2, 2]
    for number, (member, fold) in enumerate(zip(members, folds_of(run))):
        rows, model = member.splits["train"].rows.numpy(), member.model
        assert sorted([*rows, *fold]) == list(rows_of(run)["train"])
        x, spend = model_inputs(run, frame), torch.tensor(frame.spend.to_numpy())[:, None]
        y = (spend - spend[rows].mean()) / spend[rows].std(correction=0)
        optimizer, seen = torch.optim.Adam(model.parameters(), 0.03), []
        for epoch in range(14):
            for batch in torch.from_numpy(rows)[member.batches().order(epoch)[0]].split(73):
                optimizer.zero_grad()
                F.mse_loss(model(x[batch]), y[batch]).backward()
                optimizer.step()
            fold = fold.astype(int)
            seen.append((F.mse_loss(model(x[fold]), y[fold]).item(), epoch + 1, copy.deepcopy(model.state_dict())))
        _, epoch, best = min(seen)
        assert run.metrics[f"best_epoch_{number}"] == epoch
        torch.testing.assert_close(run.model.members[number].state_dict(), best, rtol=1e-5, atol=1e-6)
    assert len({run.metrics[f"best_epoch_{number}"] for number in range(4)}) > 1
    np.testing.assert_allclose(run.model(x).detach()[:, 0], run.predict(frame), rtol=1e-9)


@pytest.mark.parametrize(
    "more", ["ema=0.9 threshold=f1", "fast=false schedule=plateau", "trainer.max_steps=11 loss.weight=balanced"]
)
def test_an_ensemble_resumes_bit_for_bit_and_can_be_extended(more):
    job = *CHURN, "folds=3", "model.dropout=0.2", *more.split()
    whole = assert_resumes(7, *job)
    longer = "trainer.max_steps=30" if "max_steps" in more else "epochs=6"
    assert trainkit.resume(whole.path, longer, quiet=True).metrics["step"] == 30


def test_members_on_their_own_threads_give_the_same_bits():
    job = *CHURN, "folds=4", "model.dropout=0.2"
    assert_identical(train(*job, "threads=1"), train(*job, "threads=2"))


def test_a_stop_before_the_first_step_and_patience():
    recipe = build(compose([*CHURN, "folds=2", "device=cpu"]))
    checkpoints.save(Path("first.ckpt"), state_of(recipe, None).last_checkpoint())
    assert state_of(recipe, checkpoints.load(Path("first.ckpt"))).best is None
    found = train(*CHURN, "folds=3", "epochs=300", "patience=3", "optim.lr=0.1", "schedule=constant").metrics
    assert found["epoch"] == max(found[f"best_epoch_{number}"] for number in range(3)) + 3 < 300


def test_groups_and_copies_stay_in_one_fold(frame):
    frame.assign(shop=np.arange(230) // 10).to_csv("t.csv", index=False)
    folds = folds_of(train(*CHURN, "epochs=1", "data.split=group", "data.split_by=shop"))
    assert len(folds) == 8 and sum(len(set(fold // 10)) for fold in folds) == len(set(np.concatenate(folds) // 10))
    assert "needs as many groups" in refused_anew(*CHURN, "folds=30", "data.split=group", "data.split_by=shop")
    pd.concat([frame, frame]).drop(columns="customer_id").to_csv("t.csv", index=False)
    assert all(len(set(fold % 230)) * 2 == len(fold) for fold in folds_of(train(*CHURN, "epochs=1", "folds=3")))


def refused_anew(*job):
    shutil.rmtree("outputs")
    return refused(*job)


@pytest.mark.parametrize("split", ["data.split=time", "data.val_size=0.2"])
def test_members_share_a_time_split_or_the_users_own(split, frame):
    run = train(*SPEND, "folds=2", split)
    rows = rows_of(run)
    assert rows.keys() == {"train", "val", "test"}
    assert not torch.equal(*(member.layers[0].weight for member in run.model.members))
    error = (run.predict(frame) - frame.spend)[rows["val"]]
    assert run.metrics["val/rmse"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-4)


def test_auto_is_one_model_unless_it_is_the_usual_table_run():
    def members(*job):
        config = compose([*job, "device=cpu"])
        build(config)
        return config["folds"]

    hook, table = "callbacks=[{_target_:pytorch_lightning.Callback}]", ("data=table", "data.path=t.csv", CHURN[-1])
    assert (members(*table), members(*table, "model=auto"), members(*table, "data.split=time")) == (8, 8, 8)
    others = "model=slnn", "data.val_size=0.2", hook, "device.count=2", "trainer.overfit_batches=1"
    assert [members(*table, other) for other in others] + [members(*TINY)] == [1] * 6
    assert "callbacks, which expect one model" in refused(*table, "folds=3", hook)
    assert "several devices" in refused(*table, "folds=3", "device.count=2")
    write("own.py", "def loss(model, batch): return model(batch[0]).sum()")
    assert "a compute_loss" in refused(*table, "folds=3", "compute_loss._target_=own.loss")


def test_init_takes_over_the_folds_and_starts_each_member_from_its_namesake(frame):
    source = train(*CHURN, "folds=3", "data.split_seed=5")
    before, still = rows_of(source), ("optim.lr=1e-12", "epochs=1", f"init={source.path}")
    run = train(*CHURN, *still, "data.split_seed=6")
    np.testing.assert_equal(rows_of(run), before)
    torch.testing.assert_close(weights(run), weights(source, "best"))
    one = train(*CHURN, *still, "folds=1")
    torch.testing.assert_close(weights(one), source.model.members[0].state_dict())
    assert np.array_equal(rows_of(one)["val"], before["fold_0"])
    assert train(*CHURN, f"init={one.path}").config["folds"] == 1

    pd.concat([frame, customers(40, seed=1)]).to_csv("t.csv", index=False)
    grown = rows_of(train(*CHURN, *still))
    np.testing.assert_equal({name: rows[rows < 230] for name, rows in grown.items()}, before)
    assert sorted(np.concatenate([rows for name, rows in grown.items() if name != "train"])) == list(range(270))
    assert "too good" not in trainkit.check(*CHURN, *still)
    frame[::-1].to_csv("t.csv", index=False)
    assert "scores are too good" in trainkit.check(*CHURN, *still)
    assert "has 3 members" in refused_anew_keeping(source, *CHURN, "folds=2")


def test_a_large_category_is_learned_and_init_keeps_its_vectors_by_label():
    random = np.random.default_rng(0)
    shops = random.integers(0, 500, 4000)
    effect, x = random.normal(size=500), random.normal(size=4000)
    frame = pd.DataFrame({"x": x, "shop": [f"s{shop}" for shop in shops], "y": effect[shops] + x})
    frame[:3000].to_csv("t.csv", index=False)
    job = *TABLE[:2], "data.target=y", "folds=1", "model.hidden=[32]"
    run = train(*job, "epochs=25")
    assert run.metrics["test/rmse"] < 0.3  # with its 200 most common values, 0.65
    assert np.abs(run.predict(frame[:200].assign(shop="new")) - x[:200]).mean() < 0.3
    frame.to_csv("t.csv", index=False)
    assert train(*job, "epochs=1", "optim.lr=1e-9", f"init={run.path}").metrics["test/rmse"] < 0.35


def refused_anew_keeping(source, *job):
    return refused_anew(*job, f"init={shutil.copytree(source.path, 'source')}")


def test_a_sweep_has_one_fold_plan_and_ranks_out_of_fold():
    job = "data=table", "data.path=t.csv", "data.target=churn", "epochs=2", "device=cpu", "sweep.workers=1"
    sweep = trainkit.sweep(*job, "model=mlp,slnn", quiet=True)
    trials = [trainkit.load(path) for path in sorted(sweep.path.glob("trial_*"))]
    np.testing.assert_equal(*map(rows_of, trials))
    assert [len(folds_of(trial)) for trial in trials] == [8, 8]
    assert [row["val/loss"] for row in sweep.leaderboard] == sorted(trial.metrics["val/loss"] for trial in trials)
    assert sweep.best.evaluate()["test/loss"] == sweep.best.metrics["test/loss"]


NETS = """
    import torch

    def Net(in_features, outputs, sigmoid=False):
        return torch.nn.Sequential(torch.nn.Linear(in_features, outputs), *[torch.nn.Sigmoid()] * sigmoid)

    def squared(output, target):
        return (output - target).square().mean()
"""


@pytest.mark.parametrize(
    "job",
    [
        "data.target=churn model.outputs=2 loss=bce",
        "data.target=churn model.outputs=2 loss=mse",
        "data.target=churn model.outputs=1",
        "data.target=churn model.outputs=1 model.sigmoid=true",
        "data.target=[a,b] model.outputs=2",
        "data.target=[a,b] model.outputs=2 model.sigmoid=true",
        "data.target=spend model.outputs=1 data.scale_target=log",
        "data.target=[spend,rate] model.outputs=2 loss._target_=nets.squared optim.lr=1",
    ],
)
def test_any_built_in_task_averages_its_answers_and_exports_them(job, frame):
    write("nets.py", NETS)
    frame.assign(a=(frame.age > 40) * 1, b=(frame.rate > 40) * 1).to_csv("t.csv", index=False)
    run = train(*TABLE[:3], "folds=2", "model._target_=nets.Net", "optim.lr=0.03", *job.split())
    raw = torch.from_numpy(run._trained._read("t.csv", [], labelled=False).x)
    with torch.no_grad():
        wanted = torch.stack([task(raw) for task in run._trained.task.model.tasks]).mean(0)
    found = run.probabilities("t.csv") if run.classes else run.predict("t.csv").reshape(wanted.shape)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    if "bce" in job or "log" in job:
        exported = torch.export.load(run.export(format="pt2")).module()
        np.testing.assert_allclose(exported(raw).detach(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("job", ["unet data.count=40 data.side=16", "two_inputs data.count=200"])
def test_a_dataset_of_masks_or_of_pairs_has_folds_too(job):
    shutil.copytree(REPO / "examples", ".", dirs_exist_ok=True)
    run = assert_resumes(1, *f"experiment={job}".split(), "epochs=2", "folds=2")
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"]
    assert len(json.loads((run.path / "data.json").read_text())["members"]) == 2
    assert 0 < run.metrics["val_std/loss"] < run.metrics["val/loss"]
