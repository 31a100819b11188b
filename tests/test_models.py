import doctest
import importlib
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import refused, train, write
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from trainkit.models import MLP, SLNN, LeNet, ResNet

NET = """
    from torch import nn
    from parts import WIDTH

    class Net(nn.Module):
        def __init__(self, in_features, num_classes, depth=1):
            super().__init__()
            self.layers = nn.Sequential(nn.Flatten(), nn.Linear(in_features, WIDTH * depth), nn.Linear(WIDTH * depth, num_classes))

        def forward(self, x):
            return self.layers(x)

    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(784, 10)

        def forward(self, x):
            return self.layer(x.flatten(1))

    class Buggy(Fixed):
        def forward(self, x):
            return 1 / 0
"""  # noqa: E501
CUSTOM = ("model=custom", "data.size=8", "epochs=1")


def test_lenet_is_exactly_the_classic_net():
    model, x = LeNet((1, 32, 32), 10), torch.randn(2, 1, 32, 32)
    shapes = {name: tuple(layer.weight.shape) for name, layer in model.named_children()}
    assert shapes == {
        "conv1": (6, 1, 5, 5),
        "conv2": (16, 6, 5, 5),
        "fc1": (120, 400),
        "fc2": (84, 120),
        "fc3": (10, 84),
    }
    features = F.max_pool2d(model.conv2(F.max_pool2d(model.conv1(x).relu(), 2)).relu(), 2).flatten(1)
    assert torch.equal(model(x), model.fc3(model.fc2(model.fc1(features).relu()).relu()))


def test_slnn_is_square_and_its_width_is_capped():
    model, x = SLNN(100), torch.randn(1, 100)
    assert model.dense1.weight.shape == model.dense2.weight.shape == (100, 100)
    assert torch.equal(model(x), model.dense2(model.dense1(x).tanh()))
    assert SLNN((3, 64, 64), 5).dense2.weight.shape == (5, 512)


@given(
    st.sampled_from([LeNet, SLNN, MLP, ResNet]),
    st.integers(1, 4),
    st.integers(4, 70),
    st.integers(4, 40),
    st.integers(1, 9),
)
def test_every_model_is_sized_from_the_data(kind, channels, height, width, outputs):
    assert kind((channels, height, width), outputs)(torch.zeros(2, channels, height, width)).shape == (2, outputs)


@pytest.mark.parametrize("name", ["lenet", "sequential"])
def test_the_docstrings_examples_run(name):
    result = doctest.testmod(importlib.import_module(f"trainkit.models.{name}"))
    assert result.attempted and not result.failed


def test_sequential_infers_every_input_size():
    write(
        "experiments/net.yaml",
        """
        defaults: [{override /model: sequential}]
        model:
          layers:
            - {_target_: torch.nn.Conv2d, out_channels: 4, kernel_size: 3}
            - {_target_: torch.nn.BatchNorm2d}
            - {_target_: torch.nn.MaxPool2d, kernel_size: 2}
            - {_target_: torch.nn.Flatten}
            - {_target_: torch.nn.LayerNorm}
            - {_target_: torch.nn.Linear}
        """,
    )
    run = train("experiment=net", "data.size=8", "epochs=4")
    assert run.model[-1].weight.shape == (10, 36)
    assert run.model[1].num_batches_tracked == 23 * run.metrics["best_epoch"]  # nothing but training has counted
    assert run.metrics["test/accuracy"] > 0.7


def test_a_run_keeps_its_own_copy_of_the_users_code():
    write("net.py", NET)
    write("parts.py", "WIDTH = 5")
    first = train(*CUSTOM, "model._target_=net.Net", "model.depth=2")
    assert sorted(path.name for path in (first.path / "code").iterdir()) == ["net.py", "parts.py"]
    write("parts.py", "WIDTH = 7")
    second = train(*CUSTOM, "model._target_=net.Net")
    Path("net.py").unlink()
    assert [trainkit.load(run.path).model.layers[1].weight.shape for run in (first, second)] == [(10, 64), (7, 64)]
    assert trainkit.resume(first.path, "epochs=2", quiet=True).metrics["epoch"] == 2


def test_mistakes_around_a_custom_model_are_short_and_bugs_in_it_keep_their_traceback():
    write("net.py", NET)
    write("parts.py", "WIDTH = 5")
    assert "Did you mean 'depth'?" in refused(*CUSTOM, "model._target_=net.Net", "model.dept=2")
    assert "Did you mean 'Net'?" in refused(*CUSTOM, "model._target_=net.Nett")
    assert "does not fit inputs of shape (3, 1, 8, 8) (" in refused(*CUSTOM, "model._target_=net.Fixed")
    with pytest.raises(ZeroDivisionError):
        train(*CUSTOM, "model._target_=net.Buggy")
    write("parts.py", "import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        train(*CUSTOM, "model._target_=net.Net")


BINARY = """
    from torch import nn

    def logit(in_features):
        return nn.Sequential(nn.Linear(in_features, 1), nn.Flatten(0))

    def chance(in_features):
        return nn.Sequential(nn.Linear(in_features, 1), nn.Sigmoid())
"""


@pytest.mark.parametrize(
    ("net", "loss", "to_chance"),
    [
        ("logit", ["loss=bce"], torch.sigmoid),
        ("chance", ["loss=custom", "loss._target_=torch.nn.BCELoss"], torch.ravel),
    ],
)
def test_a_model_with_one_output_scores_the_second_of_two_classes(net, loss, to_chance):
    write("nets.py", BINARY)
    x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    np.savez("a.npz", x=x, y=x[:, 0] > 0)
    run = train("data=arrays", "data.path=a.npz", "model=custom", f"model._target_=nets.{net}", *loss, "optim.lr=0.1")
    assert run.metrics["test/accuracy"] > 0.9
    expected = to_chance(run.model(run.preprocess(x))).detach().numpy()
    np.testing.assert_allclose(run.probabilities(x)[:, 1], expected, atol=0.01)


LAZY = """
    import importlib, torch

    class Net(torch.nn.Linear):
        def __init__(self, in_features, out_features):
            super().__init__(in_features, out_features)
            self.calls = 0

        def forward(self, x):
            from .parts.scale import SCALE
            import vendored
            self.calls += 1
            if self.calls == 20:
                importlib.import_module("la" + "te")
            if self.calls == 10**9:
                import never
            return super().forward(x.flatten(1)) * SCALE
"""


def test_code_from_anywhere_on_the_path_is_kept_however_late_it_is_imported(monkeypatch):
    files = {
        "pkg/__init__.py": "",
        "pkg/net.py": LAZY,
        "pkg/parts/scale.py": "SCALE = 1",
        "late.py": "",
        "never.py": "",
    }
    for name, text in (files | {"unused.py": ""}).items():
        write(f"src/{name}", text)
    write("libs/vendored.py", "")
    write("libs/vendored-1.dist-info/RECORD", "vendored.py,,")
    for folder in ("src", "libs"):
        monkeypatch.syspath_prepend(Path(folder).absolute())
    run = train(*CUSTOM, "model._target_=pkg.net.Net")
    assert {path.relative_to(run.path / "code").as_posix() for path in (run.path / "code").rglob("*.*")} == set(files)
    x = np.random.default_rng(0).integers(0, 255, (4, 8, 8), dtype=np.uint8)
    expected = run.probabilities(x)
    for harm in (lambda: write("src/pkg/parts/scale.py", "SCALE = -1"), lambda: shutil.rmtree("src")):
        harm()
        run = trainkit.load(run.path)
        assert run.evaluate()["test/loss"] == run.metrics["test/loss"]
        direct = trainkit.load(run.path).model(run.preprocess(torch.from_numpy(x)[:, None])).softmax(1)
        np.testing.assert_allclose(direct.detach(), expected, atol=1e-6)
        assert "pkg" not in sys.modules
    assert trainkit.load(run.path).export("m.pt2").exists()
    assert trainkit.resume(run.path, "epochs=2", quiet=True).metrics["epoch"] == 2


def test_a_module_that_extends_the_path_itself_cannot_reach_an_edited_file():
    write("net.py", "import sys; sys.path.insert(0, 'lib')\n" + textwrap.dedent(NET))
    write("lib/parts.py", "import pathlib; WIDTH = int(pathlib.Path(__file__).with_name('width').read_text())")
    write("lib/width", "5")
    first = train(*CUSTOM, "model._target_=net.Net")
    assert first.model.layers[1].out_features == 5  # an unchanged file still finds what lies beside it
    write("lib/parts.py", "WIDTH = 6")
    second = train(*CUSTOM, "model._target_=net.Net")
    write("lib/parts.py", "WIDTH = 7")
    assert second.model.layers[1].out_features == 6
