"""Every model, kind of data, loss, optimizer and precision, in pairs."""

import numpy as np
import pytest
from helpers import assert_identical, bars, customers, stop_at, train, write, write_cifar, write_mnist, write_photos
from pairs import cases

import trainkit
from trainkit.config.sources import shipped

OWN = """
    import torch

    def Net(in_features, out_features):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(in_features, out_features))

    def rows():
        return [(torch.rand(1, 8, 8), n % 3) for n in range(40)]
"""


def table():
    customers(60).to_csv("t.csv", index=False)
    return ["data.path=t.csv", "data.target=spend"], "t.csv"


def arrays():
    np.savez("a.npz", x=bars(60, 8)[0], y=np.arange(60) % 2)
    return ["data.path=a.npz"], "a.npz"


# For each kind: its settings, and something to predict.
DATA = {
    "digits": lambda: (["data.size=8", "batch_size=800"], bars(3, 8)[0]),
    "curve": lambda: (["data.size=8"], np.ones((3, 8))),
    "mnist": lambda: ([f"data.path={write_mnist('m')}"], bars(3)[0]),
    "fashion_mnist": lambda: ([f"data.path={write_mnist('m')}"], bars(3)[0]),
    "cifar10": lambda: ([f"data.path={write_cifar('c')}"], np.zeros((3, 32, 32, 3), np.uint8)),
    "table": table,
    "images": lambda: ([f"data.path={write_photos('p', count=4)}"], "p"),
    "arrays": arrays,
    "custom": lambda: (["data._target_=own.rows"], np.ones((3, 8, 8))),
}
AXES = {
    "model": [name for name in shipped("model") if name not in ("auto", "pretrained")],
    "data": list(shipped("data")),
    **{group: [name for name in shipped(group) if name not in ("auto", "custom")] for group in ("loss", "optim")},
    "precision": ["32", "64", "bf16", "16"],
}
MORE = {
    "custom": ["model._target_=own.Net"],
    "resnet": ["model.width=2", "model.blocks=[1]"],
    "lbfgs": ["optim.max_iter=2"],
}


def refusal(choice):
    """Why these choices, or some of them, cannot train together."""
    vectors = choice.get("data") in ("curve", "table")
    if vectors and choice.get("model") in ("lenet", "resnet"):
        return "it needs images"
    if vectors and choice.get("loss") in ("cross_entropy", "nll", "bce"):
        return "needs classes"
    return "precision=16" if (choice.get("optim"), choice.get("precision")) == ("lbfgs", "16") else None


def doing_once(cases):
    """The pictures depend on the data and the precision alone, and an export on no optimizer."""
    done = set()
    for case in cases:
        new = set() if refusal(case) else set(case.items()) - done
        done |= new
        axes = {axis for axis, _ in new}
        draws = [pytest.mark.draws] * bool(axes & {"data", "precision"})
        yield pytest.param(case, bool(axes - {"optim"}), marks=draws, id="-".join(case.values()))


@pytest.mark.parametrize(("case", "exports"), doing_once(cases(AXES, refusal)))
def test_each_pair_trains_resumes_predicts_and_exports_or_is_refused_with_the_reason(case, exports):
    write("own.py", OWN)
    settings, inputs = DATA[case["data"]]()
    arguments = [f"{key}={value}" for key, value in case.items()]
    arguments += [*settings, *MORE.get(case["model"], []), *MORE.get(case["optim"], []), "epochs=2"]
    if reason := refusal(case):
        with pytest.raises(trainkit.Mistake, match=reason):
            train(*arguments)
        return
    stop_at(1, train, *arguments, "out=run")
    run = trainkit.resume("run", quiet=True)
    assert_identical(run, train(*arguments))
    assert np.isfinite(run.probabilities(inputs) if run.classes else run.predict(inputs)).all()
    # ONNX is much the slower, so only some cases take it.
    onnx = case["precision"] in ("32", "64") and case["optim"] in ("adam", "sgd")
    assert not exports or run.export(format="onnx" if onnx else "pt2").stat().st_size > 1000
