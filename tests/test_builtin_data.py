import functools
import hashlib
import http.server
import math
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import bars, build, refused, train, write_cifar, write_mnist
from sklearn.datasets import load_digits

from trainkit.config.compose import compose
from trainkit.data import builtin, downloads
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake


def test_digits_are_scikit_learns_and_normalised_by_the_training_split():
    recipe = build(compose(["device=cpu", "seed=5"]))
    split = recipe.data.splits["train"]
    assert split.y.tolist() == load_digits().target.tolist()
    x = recipe.task.inputs(split.x[split.rows])
    assert x.shape == (1437, 1, 32, 32)
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=1e-4)
    assert torch.equal(builtin.digits(Splitter()).splits["test"].rows, recipe.data.splits["test"].rows)
    assert not torch.equal(builtin.digits(Splitter(split_seed=1)).splits["test"].rows, recipe.data.splits["test"].rows)


def test_the_curve_is_one_unnormalised_sample():
    recipe = build(compose(["data=curve", "data.size=5", "precision=64", "device=cpu"]))
    x, y = next(recipe.batches().epoch(0)).items
    assert list(recipe.data.splits) == ["train"]
    assert x.tolist() == [[0, 0.25, 0.5, 0.75, 1]]
    assert torch.equal(y, (2 * math.pi * x).sin())


@pytest.mark.parametrize("packed", [True, False])
def test_mnist_from_a_folder_keeps_its_test_split_and_is_padded(packed):
    recipe = build(compose(["data=mnist", f"data.path={write_mnist('copy', packed)}", "device=cpu"]))
    assert {name: len(split) for name, split in recipe.data.splits.items()} == {"train": 170, "val": 30, "test": 50}
    x, description = recipe.task.inputs(recipe.data.splits["test"].x), recipe.data.description
    raw = (x * description.inputs.scale[0] + description.inputs.center[0]).round()[:, 0]
    np.testing.assert_array_equal(raw, np.pad(bars(50, seed=1)[0], [(0, 0), (2, 2), (2, 2)]))


def test_cifar_reads_the_same_packed_or_not():
    write_cifar("unpacked/cifar-10-batches-bin")
    with tarfile.open("cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add("unpacked/cifar-10-batches-bin", "cifar-10-batches-bin")
    sets = [downloads.cifar10(Splitter(), path) for path in ("unpacked", "cifar-10-binary.tar.gz")]
    assert sets[0].fingerprint == sets[1].fingerprint
    test = sets[0].splits["test"]
    assert (test.x[3, :, 10, 0].tolist(), test.y.tolist()) == ([255, 127, 63], list(range(10)))


def test_a_download_is_checked_and_made_once(monkeypatch):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    folder = Path(write_mnist("served")).absolute()
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("TRAINKIT_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads.MNIST, "url", f"http://127.0.0.1:{server.server_port}/")
    try:
        with pytest.raises(Mistake, match="checksum is wrong"):
            downloads.mnist(Splitter())
        sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in folder.iterdir()}
        monkeypatch.setattr(downloads.MNIST, "md5", sums)
        assert downloads.mnist(Splitter()).fingerprint == downloads.mnist(Splitter()).fingerprint
        assert len(requests) == 1 + 4
    finally:
        server.shutdown()
        server.server_close()
    monkeypatch.setenv("TRAINKIT_CACHE", "empty")
    assert "To use a local copy, set data.path" in refused("data=mnist")


def test_a_damaged_or_incomplete_copy_is_named():
    file = Path(write_mnist("copy"), "t10k-images-idx3-ubyte.gz")
    file.write_bytes(file.read_bytes()[:500])
    assert file.name in refused("data=fashion_mnist", "data.path=copy")
    file.unlink()
    assert "has no t10k-images" in refused("data=fashion_mnist", "data.path=copy")


@pytest.mark.parametrize("name", ["lenet_mnist", "lenet_fashion"])
def test_the_mnist_experiments_learn(name):
    run = train(f"experiment={name}", f"data.path={write_mnist('copy')}", "batch_size=16", "data.augment.shift=0")
    assert run.metrics["test/accuracy"] > 0.9
    assert sum(p.numel() for p in run.model.parameters()) == 61_706


def test_the_cifar_experiment_trains_its_resnet():
    run = train("experiment=resnet_cifar10", f"data.path={write_cifar('copy')}", "epochs=1")
    assert (len(run.model.blocks), run.model.head.in_features, run.metrics["step"]) == (9, 128, 1)
    assert run.metrics["train/loss"] == pytest.approx(math.log(10), abs=0.5)
