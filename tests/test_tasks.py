"""Any batch, and the tasks beyond one class or one quantity for each row."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, assert_resumes, plain_loop, refused, train, weights, write
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch.utils._python_dispatch import TorchDispatchMode

import trainkit
from trainkit.data.batches import Batch
from trainkit.data.description import Description
from trainkit.data.fields import Array, Labels, Positions
from trainkit.tasks import Task, Terms

OWN = """
    import types, torch
    from torch import nn
    from torch.nn.utils.rnn import pad_sequence

    def by_name(flat=False):
        rows = [({"b": b, "a": a}, int(a.sum() > b.sum())) for a, b in torch.randn(120, 2, 3)]
        return [x | {"labels": y} for x, y in rows] if flat else rows

    class Two(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
        def forward(self, a, b):
            return types.SimpleNamespace(logits=super().forward(a - 2 * b))

    def triples():
        return [(torch.ones(2), n % 2, n) for n in range(30)]

    def sentences():
        return [(words, words % 3) for words in (torch.randint(1, 9, (2 + n % 5,)) for n in range(80))]

    def pad(items, fill=-100):
        words, tags = zip(*items)
        return pad_sequence(words, True), pad_sequence(tags, True, fill)

    def Tagger(classes=3):
        return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, classes))

    def Reader():
        return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(8, 2))

    def Linear(in_features, out_features):
        return nn.Linear(in_features, out_features)

    def Masker(sigmoid=False):
        return nn.Sequential(nn.Conv2d(1, 1, 1), nn.Sigmoid() if sigmoid else nn.Identity())

    def dice(output, target):
        assert target.shape[1:] == (1, 6, 6) and set(target.unique().tolist()) <= {0, 1}
        found = output.sigmoid()
        return 1 - 2 * (found * target).sum() / (found.sum() + target.sum())

    def squared(output, target):
        return (output - target).square().mean()

    def squeezing(output, target):
        return (output.squeeze(1) - target).square().mean()

    def widening(output, target):
        return (output - target[:, None]).square().mean()

    def hinge(output, target):
        assert set(target.tolist()) <= {-1, 1}
        return (1 - output.squeeze(1) * target).relu().mean()

    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = nn.Parameter(torch.zeros(6, 6))
        def forward(self, tokens):
            return self.scores[tokens.long()].transpose(1, 2)

    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    def Sigmoid(in_features, out_features):
        return nn.Sequential(nn.Linear(in_features, out_features), nn.Sigmoid())

    def Segmenter(num_classes):
        return nn.Conv2d(1, num_classes, 1)

    def Bag():
        return nn.EmbeddingBag(50, 2, sparse=True)

    def Tied():
        net = nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 6))
        net[1].weight = net[0].weight
        return net

    def unshifted():
        return [{"input_ids": words, "labels": words} for words in torch.randint(9, (30, 4))]

    class Centres(nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = nn.Parameter(torch.zeros(3, 3))
        def forward(self, embedding, y):
            return nn.functional.cross_entropy(embedding @ self.centres.T, y)
"""
DATASET, ARRAYS = ("data=custom", "epochs=2", "batch_size=16"), ("data=arrays", "data.path=a.npz", "epochs=2")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def own_code():
    write("own.py", OWN)


@pytest.mark.parametrize("flat", ["false", "true"])
def test_a_dict_is_passed_by_keyword_and_logits_are_found(flat):
    job = *DATASET, "data._target_=own.by_name", f"data.flat={flat}", "model._target_=own.Two"
    run = train(*job)
    expected = plain_loop(job, lambda model, batch: F.cross_entropy(model(**batch[0]).logits, batch[1]))
    torch.testing.assert_close(weights(run), expected)
    a, b = torch.randn(2, 5, 3)
    assert run.predict({"a": a.numpy(), "b": b}).tolist() == run.model(a, b).logits.argmax(1).tolist()
    with pytest.raises(trainkit.Mistake, match="several tensors"):
        run.export()


def test_a_batch_that_no_built_in_loss_can_take_is_named():
    assert "gives 3 things" in refused(*DATASET, "data._target_=own.triples", "model._target_=own.Two")
    assert "data.collate" in refused(*DATASET, "data._target_=own.sentences", "model._target_=own.Tagger")
    assert "no built-in model" in refused(*DATASET, "data._target_=own.by_name")


TAGGING = *DATASET, "data._target_=own.sentences", "data.collate=own.pad", "model._target_=own.Tagger", "precision=64"


def test_padded_positions_are_left_out_of_the_loss_and_the_scores_however_a_step_is_cut():
    run = assert_resumes(3, *TAGGING)
    expected = plain_loop(TAGGING, lambda model, batch: F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1]))
    torch.testing.assert_close(weights(run), expected)
    in_parts = train(*TAGGING, "batch_size=4", "accumulate=4")
    torch.testing.assert_close(weights(in_parts), expected)
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert in_parts.metrics[name] == pytest.approx(run.metrics[name])
    assert run.predict(torch.tensor([[1, 2, 3]])).shape == (1, 3)


def test_a_collate_function_is_code_that_needs_trust(cli, monkeypatch):
    job = "data=custom", "data._target_=torch.nn.ModuleList", "data.collate=os.system"
    write("run/run.json", '{"format": 2}')
    write("run/config.yaml", cli(*job, "--cfg", "job")[1])
    assert "would run os.system" in cli("evaluate", "run")[2]


def test_whole_numbers_are_indices_for_an_embedding_and_the_model_may_have_more_classes():
    x = RANDOM.integers(50, size=(300, 2)).astype(np.uint16)
    np.savez("a.npz", x=x, y=x[:, 0] % 2)
    run = train(*ARRAYS, "model._target_=own.Reader", "epochs=12", "optim.lr=0.05")
    assert run.metrics["val/accuracy"] == 1 and (run.predict(x) == x[:, 0] % 2).mean() > 0.98
    assert torch.export.load(run.export("m.pt2")).module()(torch.tensor([[7, 0]])).argmax() == 1
    assert "inputs standardised" in trainkit.check(*ARRAYS, "model._target_=own.Linear")
    np.savez("a.npz", x=x % 20, y=x % 7)
    run = train(*ARRAYS, "model._target_=own.Tagger", "model.classes=250000", "epochs=1", "data.val_size=0.8")
    assert run.probabilities(x[:1] % 20).shape == (1, 2, 250_000)


def test_an_ignored_label_is_no_class():
    y = np.where(np.arange(200) % 5, X[:, 0] > 0, -100)
    np.savez("a.npz", x=X, y=y)
    job = *ARRAYS, "model._target_=own.Linear", "optim.lr=0.1"
    run = train(*job)
    assert run.classes == ["0", "1"]
    torch.testing.assert_close(weights(run), plain_loop(job, lambda model, b: F.cross_entropy(model(b[0]), b[1])))
    assert run.evaluate((X, y))["test/accuracy"] == (run.predict(X) == y)[y >= 0].mean()


@pytest.mark.parametrize("loss", ["loss=custom loss._target_=own.dice", "loss=bce", "", "model.sigmoid=true"])
def test_binary_masks_reach_the_loss_as_they_are(loss):
    masks = (RANDOM.random((60, 1, 6, 6)) < 0.3).astype(np.float32)
    np.savez("a.npz", x=masks + RANDOM.normal(0, 0.1, masks.shape), y=masks)
    run = train(*ARRAYS, "model._target_=own.Masker", "epochs=15", "optim.lr=0.3", *loss.split())
    assert run.metrics["test/iou"] > 0.97
    assert (run.predict(masks) == masks[:, 0]).all()


@pytest.mark.parametrize("loss", ["squared", "squeezing", "widening"])
def test_a_users_loss_sees_the_targets_own_values_and_is_never_broadcast(loss):
    np.savez("a.npz", x=X, y=50 + 3 * X[:, 0])
    job = *ARRAYS, "model._target_=own.Linear"
    expected = plain_loop(
        (*job, "data.scale_target=false"), lambda model, batch: F.mse_loss(model(batch[0]), batch[1].view(-1, 1))
    )
    run = train(*job, "loss=custom", f"loss._target_=own.{loss}")
    torch.testing.assert_close(weights(run), expected)
    assert run.metrics["val/loss"] == pytest.approx(run.metrics["val/rmse"] ** 2, rel=1e-4)


def test_a_built_in_model_is_brought_to_the_units_of_a_users_loss():
    np.savez("a.npz", x=X, y=5000 + 300 * X[:, 0])
    run = train(*ARRAYS, "epochs=15", "loss=custom", "loss._target_=own.squared")
    assert run.metrics["val/loss"] == pytest.approx(run.metrics["val/rmse"] ** 2, rel=1e-2)
    assert run.metrics["val/r2"] > 0.95


@pytest.mark.parametrize(
    ("factor", "more", "words"),
    [(1, "", "unchanged"), (100, "", "standardised"), (1, "data.scale_target=true", "standardised")],
)
def test_the_header_says_what_is_done_unasked(factor, more, words):
    np.savez("a.npz", x=X, y=X * factor)
    header = trainkit.check(*ARRAYS, "model._target_=own.Linear", "optim=sgd", *more.split())
    assert all(part in header for part in (f"targets {words}", "inputs standardised", "momentum 0.9", "rate rises"))


def test_a_loss_with_parameters_has_them_trained_and_stored_whatever_the_output():
    np.savez("a.npz", x=X, y=X[:, :3].argmax(1))
    job = *ARRAYS, "model._target_=own.Linear", "loss=custom", "loss._target_=own.Centres"
    run = assert_resumes(4, *job, "epochs=8", "optim.lr=0.1")
    assert run.metrics["test/loss"] < 0.6 and run.evaluate() == {"test/loss": run.metrics["test/loss"]}
    with pytest.raises(trainkit.Mistake, match="only its own loss can read"):
        run.predict(X)


def test_labels_of_minus_one_reach_a_users_loss():
    np.savez("a.npz", x=X, y=np.sign(X[:, 0]))
    job = "model._target_=own.Linear model.out_features=1 loss=custom loss._target_=own.hinge optim.lr=0.3 epochs=9"
    assert (train(*ARRAYS, *job.split()).predict(X) == np.sign(X[:, 0])).mean() > 0.95


def test_tokens_are_found_however_they_are_looked_up_and_so_is_the_axis_of_as_many_classes():
    x = RANDOM.integers(6, size=(100, 6))
    np.savez("a.npz", x=x, y=(x + 1) % 6)
    assert train(*ARRAYS, "model._target_=own.Table").metrics["test/accuracy"] == 1
    with pytest.raises(trainkit.Mistake, match="repeat its inputs"):
        train(*DATASET, "data._target_=own.unshifted")


def test_sparse_gradients_train_and_a_tied_layer_freezes_under_either_name():
    x = RANDOM.integers(6, size=(100, 5))
    np.savez("a.npz", x=x, y=x[:, 0] % 2)
    job = *ARRAYS, "model._target_=own.Bag", "optim=sgd", "optim.momentum=0"
    expected = plain_loop(
        job, lambda model, b: F.cross_entropy(model(b[0]), b[1]), lambda m: torch.optim.SGD(m.parameters(), 0.03)
    )
    torch.testing.assert_close(weights(train(*job)), expected)
    np.savez("a.npz", x=x, y=x)
    one, other = (weights(train(*ARRAYS, "model._target_=own.Tied", f"freeze={n}.weight")) for n in (0, 1))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_masks_may_be_one_hot_and_255_is_never_taken_for_a_class():
    masks = RANDOM.integers(3, size=(40, 5, 5))
    job, x = (*ARRAYS, "model._target_=own.Segmenter", "loss=cross_entropy"), masks[:, None].astype(np.float32)
    np.savez("a.npz", x=x, y=np.where(masks == 2, 255, masks))
    assert "+loss.ignore_index=255" in refused(*job)
    np.savez("a.npz", x=x, y=masks)
    plain = train(*job)
    np.savez("a.npz", x=x, y=np.eye(3, dtype=np.float32)[masks].transpose(0, 3, 1, 2))
    assert_identical(train(*job), plain)


@pytest.mark.parametrize("loss", ["auto", "bce"])
def test_a_closing_sigmoid_is_not_applied_twice(loss):
    np.savez("a.npz", x=X, y=X > 0)
    job = *ARRAYS, "model._target_=own.Sigmoid", f"loss={loss}"
    expected = plain_loop(job, lambda model, batch: F.binary_cross_entropy(model(batch[0]), batch[1]))
    torch.testing.assert_close(weights(train(*job)), expected)


def test_soft_labels_and_a_squeezed_batch_of_one_row():
    np.savez("a.npz", x=X, y=torch.tensor(X).softmax(1).numpy())
    job = *ARRAYS, "model._target_=own.Squeezing", "loss=cross_entropy", "batch_size=139"
    run = train(*job)
    expected = plain_loop(job, lambda model, batch: F.cross_entropy(model(batch[0]).view(-1, 4), batch[1]))
    torch.testing.assert_close(weights(run), expected)
    assert run.predict(X[:1]).sum() == pytest.approx(1)


def labelled_table():
    frame = pd.DataFrame(X, columns=[*"abcd"])
    hot = pd.DataFrame(X[:, :3] > 0.3, columns=["cat", "dog", "owl"])
    return frame, hot


def test_labels_in_columns_in_one_cell_and_in_an_array_are_one_task(cli):
    frame, hot = labelled_table()
    joined = hot.apply(lambda row: " ; ".join(hot.columns[row]), axis=1)
    frame.join(hot.replace({True: "yes", False: "No"})).to_csv("columns.csv", index=False)
    frame.assign(tags=joined.mask(frame.index % 20 == 7, joined.str.upper().str.replace("DOG", "DOG."))).to_csv(
        "cell.csv", index=False
    )
    common = "data=table", "epochs=12"
    columns = train(*common, "data.path=columns.csv", "data.target=[cat,dog,owl]")
    cell = train(*common, "data.path=cell.csv", "data.target=tags", "data.task=multilabel")
    assert_identical(columns, cell)
    frame.join(hot.replace({True: "x", False: ""})).to_csv("marks.csv", index=False)
    assert_identical(train(*common, "data.path=marks.csv", "data.target=[cat,dog,owl]"), cell)
    frame.assign(tags=[list(hot.columns[row]) for row in hot.to_numpy()]).to_parquet("lists.parquet")
    lists = train(*common, "data.path=lists.parquet", "data.target=tags", "data.task=multilabel")
    assert lists.evaluate()["test/f1"] == cell.metrics["test/f1"]
    assert cell.classes == list(hot) and cell.metrics["test/f1"] > 0.85
    found = cell.predict(frame)
    assert cell.evaluate("cell.csv")["test/f1"] == pytest.approx(sk.f1_score(hot, found, average="micro"))
    assert cli("predict", cell.path, "cell.csv", "-o", "p.csv")[0] == 0
    written = pd.read_csv("p.csv").fillna("")
    assert written.prediction.tolist() == [";".join(hot.columns[row == 1]) for row in found]
    exported = torch.export.load(cell.export("m.pt2")).module()(torch.tensor(X))
    np.testing.assert_allclose(exported.detach(), written[["p_cat", "p_dog", "p_owl"]], atol=1e-5)
    frame.assign(tags="cat;bat").to_csv("new.csv", index=False)
    assert "line 2: the label 'cat;bat'" in cli("evaluate", cell.path, "new.csv")[2]

    np.savez("a.npz", x=X, y=hot.to_numpy(np.uint8))
    job = *ARRAYS, "model._target_=own.Linear"
    expected = plain_loop(job, lambda model, batch: F.binary_cross_entropy_with_logits(model(batch[0]), batch[1]))
    torch.testing.assert_close(weights(train(*job)), expected)
    assert "regression" in trainkit.check(*job, "loss=mse").splitlines()[1]


def score(loss, target, output, y, **about):
    description = Description("arrays", Array([1], "float32"), target, **about)
    task = Task.BY_TARGET[type(target)](torch.nn.Identity(), loss, description, Terms())
    return task.score((Batch(*pair, len(pair[1])) for pair in zip(output.split(3), y.split(3))), "s")


@given(st.integers(3, 6), st.integers(0, 1000))
def test_streamed_metrics_agree_with_scikit_learn(count, seed):
    torch.manual_seed(seed)
    output, y = torch.randn(8, count, 4, 5), torch.randint(-1, count, (8, 4, 5))
    target = Positions(count=count, axes=2, ignored=-1)
    found = score(torch.nn.CrossEntropyLoss(ignore_index=-1), target, output, y, class_axis=1)
    true, guess = y[y >= 0], output.argmax(1)[y >= 0]
    expected = F.cross_entropy(output, y, ignore_index=-1).item(), sk.accuracy_score(true, guess)
    assert list(found.values()) == pytest.approx([*expected, sk.jaccard_score(true, guess, average="macro")], rel=1e-5)

    output, y = torch.randn(20, count), torch.randint(2, (20, count)).float()
    found = score(torch.nn.BCEWithLogitsLoss(), Labels(classes=["a"] * count), output, y)
    expected = F.binary_cross_entropy_with_logits(output, y).item(), sk.accuracy_score(y, output > 0)
    assert list(found.values()) == pytest.approx([*expected, sk.f1_score(y, output > 0, average="micro")], rel=1e-5)


def test_no_tensor_of_rows_times_classes_is_made_to_evaluate_or_to_predict():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    x, y = RANDOM.normal(size=(6000, 2)), np.arange(6000) % 3000
    np.savez("a.npz", x=x, y=y)
    run = train(*ARRAYS, "epochs=1", "batch_size=64", "model=slnn", "loss=cross_entropy", "data.val_size=0.3")
    with Largest() as seen:
        assert run.evaluate((x, y))["test/accuracy"] == (run.predict(x) == y).mean()
    assert seen.size <= 1024 * 3000
