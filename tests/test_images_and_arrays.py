import gzip
import io
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical, bars, idx_bytes, refused, stop_at, train, write, write_mnist, write_photos
from PIL import Image

import trainkit
from trainkit.data import arrays, decode, image_cache
from trainkit.data.images import images
from trainkit.data.inputs import read_inputs
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake

PICTURE = np.kron(np.array([[0, 85], [170, 255]], np.uint8), np.ones((8, 8), np.uint8))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        Image.fromarray(PICTURE.astype(np.uint16) * 257).save,
        Image.fromarray(PICTURE).convert("P").save,
        Image.fromarray(PICTURE).convert("RGBA").save,
        Image.fromarray(np.stack([np.zeros_like(PICTURE), 255 - PICTURE], 2)).save,  # black ink, by its alpha alone
        rotated,
    ],
)
def test_every_mode_gives_the_same_pixels(save):
    save("a.png")
    for channels in (1, 3):
        np.testing.assert_array_equal(
            decode.decode_all([Path("a.png")], (channels, 16, 16), {})[0], [PICTURE] * channels
        )


def test_classes_match_by_name_across_splits_and_strays_are_skipped():
    write_photos("p/Train")
    write_photos("p/valid", ["RED", "green"], 2)
    for stray in ("p/Train/red/.DS_Store", "p/Train/red/._0.JPG", "p/Train/red/notes.txt", "p/Train/.cache/x.png"):
        write(stray, "not an image")
    data = images(Splitter(), "p")
    assert data.description.target.classes == ["blue", "green", "red"]
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 24, "val": 4}
    assert data.splits["val"].y.tolist() == [2, 2, 1, 1]
    assert data.splits["val"].x.float().mean((2, 3)).argmax(1).tolist() == [0, 0, 1, 1]
    assert "skipped 1 other file: notes.txt" in data.report
    Path("p/valid/green").rename("p/valid/greens")
    with pytest.raises(Mistake, match="Should it be named 'green'"):
        images(Splitter(), "p")


def test_unreadable_and_oversized_images_are_named(monkeypatch):
    write_photos("p")
    write("p/red/broken.png", "text")
    Path("p/blue/1.png").write_bytes(Path("p/blue/1.png").read_bytes()[:200])
    message = refused("data=images", "data.path=p")
    assert "p/red/broken.png" in message and "p/blue/1.png" in message
    monkeypatch.setattr(decode, "MAX_PIXELS", 100)
    assert "more pixels than" in refused("data=images", "data.path=p")
    assert "It needs one for each class" in refused("data=images", "data.path=p/red")


def test_images_are_decoded_once_and_the_cache_notices_changes(monkeypatch):
    monkeypatch.setenv("TRAINKIT_CACHE", "cache")
    decoded, original = [], decode.pixels
    monkeypatch.setattr(decode, "pixels", lambda *arguments: decoded.append(1) or original(*arguments))
    first = images(Splitter(), write_photos("p"))
    assert (images(Splitter(), "p").fingerprint, len(decoded)) == (first.fingerprint, 24)
    before = os.stat("p/red/1.png")
    Image.new("RGB", (20, 20)).save("p/red/1.png")
    os.utime("p/red/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert images(Splitter(), "p").fingerprint != first.fingerprint
    assert len(list(Path("cache").rglob("*.npy"))) == 2


@pytest.mark.parametrize("file", [0, 1])
def test_a_damaged_cache_is_written_again_and_one_that_cannot_be_written_is_done_without(monkeypatch, file):
    monkeypatch.setenv("TRAINKIT_CACHE", "cache")
    whole = images(Splitter(), write_photos("p")).fingerprint
    path = sorted(Path("cache").rglob("*.npy"))[file]
    content = path.read_bytes()
    path.write_bytes(content[:300] + b"\x7f" * 40 + content[340:])
    assert images(Splitter(), "p").fingerprint == whole and path.read_bytes() == content
    monkeypatch.setenv("TRAINKIT_CACHE", os.path.join(os.devnull, "nowhere"))
    assert images(Splitter(), "p").fingerprint == whole


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("TrainData", "Testing"),
     ("train2017", "testset"), ("pets/Train Images", "pets/TEST")],
)  # fmt: skip
def test_split_folders_are_never_the_classes(train, test):
    write_photos(f"p/{train}", count=4)
    write_photos(f"p/{test}", count=2, seed=1)
    data = images(Splitter(), "p")
    assert (data.description.target.classes, len(data.splits["test"])) == (["blue", "green", "red"], 6)


def test_folders_that_may_be_splits_are_refused_and_a_class_may_be_called_train():
    for name in ("learn", "test"):
        write_photos(f"p/{name}", count=2)
    with pytest.raises(Mistake, match="look like splits, but none is named train"):
        images(Splitter(), "p")
    for name in ("train_a", "train_b"):
        write_photos(f"q/{name}", count=2)
    with pytest.raises(Mistake, match="could each be the train split"):
        images(Splitter(), "q")
    Path(write_photos("vehicles"), "red").rename("vehicles/train")
    assert images(Splitter(), "vehicles").description.target.classes == ["blue", "green", "train"]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [(np.float32, 0, 1.01), (np.uint16, 0, 4095), (np.int32, 0, 1023), (np.float32, 280, 310), (np.float32, -1, 1)],
)
def test_deep_images_share_one_scale_from_the_training_images(dtype, black, white):
    def save(path, share, peak=None):
        values = np.full((16, 16), black + share * (white - black))
        values[0, :2] = black, peak or values[1, 1]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(dtype)).save(path)

    shares = np.linspace(0.1, 1, 60)
    for number, share in enumerate(shares):
        save(f"p/train/{'ab'[number // 30]}/{number:02d}.tif", share, 60_000 if number == 7 else None)
    save("p/val/a/bright.tif", 0.5, white + (white - black))
    data = images(Splitter(), "p")
    np.testing.assert_allclose(data.splits["train"].x[:, 0, 8, 8], shares * 255, atol=1)
    assert read_inputs(data.description, "p/val/a/bright.tif", False).x[0, 0, 8, 8] == pytest.approx(127.5, abs=1)


@pytest.mark.parametrize(("dtype", "code"), [(np.uint16, 65535), (np.float32, -9999), (np.float32, -3.4e38)])
def test_a_hot_pixel_or_a_code_for_no_data_in_every_image_leaves_the_contrast(dtype, code):
    for number in range(12):
        values = np.random.default_rng(number).integers(0, 111, (16, 16)).astype(dtype)
        values[:2] = code
        Path("p", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"p/{'ab'[number % 2]}/{number}.tif")
    assert images(Splitter(), "p").splits["train"].x[:, :, 2:].float().std() > 60


def test_the_scale_ignores_held_out_images_and_an_unknown_one_is_refused():
    def save(path, peak):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.linspace(0, peak, 256, dtype=np.float32).reshape(16, 16)).save(path)

    paths = [f"p/{'ab'[number // 10]}/{number:02d}.tif" for number in range(20)]
    for number, path in enumerate(paths):
        save(path, 1 - number / 100)
    first = images(Splitter(), "p")
    save(paths[first.splits["test"].rows[0]], 2)
    assert images(Splitter(), "p").description == first.description
    with pytest.raises(Mistake, match="float32, and no training image's were"):
        read_inputs(images(Splitter(), write_photos("bytes")).description, paths[0], False)


def test_data_on_disk_trains_as_data_in_memory_does(monkeypatch):
    x, y = bars(100, 16)
    np.save("x.npy", np.stack([x] * 3, 3))
    np.save("y.npy", y)
    kinds = [("data=images", f"data.path={write_photos('p')}"), ("data=arrays", "data.path=x.npy", "data.target=y.npy")]
    in_memory = [train(*kind, "epochs=1", "data.augment=true") for kind in kinds]
    for module in (image_cache, arrays):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 0)
    assert isinstance(images(Splitter(), "p").splits["train"].x, np.memmap)
    assert isinstance(arrays.arrays(Splitter(), "x.npy", "y.npy").splits["train"].x, np.memmap)
    for kind, expected in zip(kinds, in_memory):
        assert_identical(train(*kind, "epochs=1", "data.augment=true"), expected)
        assert expected.config["model"]["_target_"].endswith("ResNet")


def test_every_array_layout_gives_the_same_data():
    (x, y), (test_x, test_y) = bars(200), bars(50, seed=1)
    np.savez("keras.npz", x_train=x, y_train=y[:, None], x_test=test_x, y_test=test_y[:, None])
    np.savez_compressed("hot.npz", X=x[..., None], Y=np.eye(10)[y])
    np.savez("test.npz", test_x[:, None], test_y.astype(np.float32))
    Path("npy").mkdir()
    for name, array in {"train_x": x, "train_y": y, "x_test": test_x, "y_test": test_y}.items():
        np.save(f"npy/{name}.npy", array)
    sets = [arrays.arrays(Splitter(), path) for path in ("keras.npz", "npy", write_mnist("idx"))]
    sets += [
        arrays.arrays(Splitter(), path, test_path="test.npz") for path in ("hot.npz", "idx/train-images-idx3-ubyte.gz")
    ]
    assert len({data.fingerprint for data in sets}) == 1
    assert (sets[0].description.inputs.shape, sets[0].description.target.width) == ((1, 28, 28), 10)


def test_copies_of_an_image_or_a_row_stay_in_one_split():
    for file in list(Path(write_photos("photos", count=15)).glob("*/*")):
        file.with_stem(f"{file.stem} (copy)").write_bytes(file.read_bytes())
    x = np.random.default_rng(0).normal(size=(45, 3))
    np.savez("a.npz", x=np.tile(x, (2, 1)), y=np.tile(x[:, 0], 2))
    for data in (images(Splitter(), "photos"), arrays.arrays(Splitter(), "a.npz")):
        distinct = [{row.numpy().tobytes() for row in split.x[split.rows]} for split in data.splits.values()]
        assert len(distinct) == 3 and sum(map(len, distinct)) == 45
        assert "45 duplicate rows" in data.report[0]


def test_vectors_with_several_targets_are_regression():
    x = np.random.default_rng(0).normal(size=(400, 5))
    np.savez("a.npz", x=x, y=x[:, :2] * 100 + 7)
    run = train("data=arrays", "data.path=a.npz", "epochs=15")
    assert run.metrics["test/r2"] > 0.95
    np.testing.assert_allclose(run.predict(x[:3]), x[:3, :2] * 100 + 7, atol=30)


def huge_header():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 9)})
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.npz", lambda p: np.savez(p, x=np.array([{}, {}]), y=[0, 1]), "pickles are not loaded"),
        ("a.npz", lambda p: np.savez(p, x=np.ones((5, 2)), y=[0, 1]), "has 5 inputs, but its targets"),
        ("a.npz", lambda p: np.savez(p, x=[[1.0], [np.nan]], y=[0, 1]), "NaN or infinity in row 1"),
        ("a.npz", lambda p: np.savez(p, foo=[1], bar=[2]), "only foo, bar"),
        ("a.npy", lambda p: np.save(p, np.ones((5, 2))), "data.target=y.npy"),
        ("a.npy", lambda p: Path(p).write_bytes(huge_header()), "cannot read"),
        ("a-images-idx3-ubyte", lambda p: Path(p).write_bytes(idx_bytes(bars(9)[0])[:-5]), "cut short"),
        (
            "a-images-idx3-ubyte.gz",
            lambda p: Path(p).write_bytes(gzip.compress(struct.pack(">4I", 0x803, *[9999] * 3))),
            "the limit",
        ),
    ],
)
def test_bad_arrays_are_named(name, make, words):
    make(name)
    assert words in refused("data=arrays", f"data.path={name}")


DATASETS = """
    import random, numpy, torch
    from PIL import Image
    from torch.utils.data import Dataset, IterableDataset

    class Noisy(Dataset):
        def __init__(self, size):
            self.centres = torch.randn(3, 6) * 3
            self.size = size
        def __len__(self):
            return self.size
        def __getitem__(self, row):
            return self.centres[row % 3] + torch.randn(6) + random.random() + numpy.random.rand(), "abc"[row % 3]

    class Stream(IterableDataset):
        def __iter__(self):
            return ((x, 3 * x.sum()) for x in torch.randn(200, 4))

    def both():
        return {"train": Stream(), "val": Stream()}

    class Halves(IterableDataset):
        def __iter__(self):
            return (([n / 2 if n else 0], n % 2) for n in range(20))

    def pictures():
        return [(Image.new("RGB", (20, 20), (160 * (n % 2) + n, 0, 0)), n % 2) for n in range(90)]

    def deep():
        return [(Image.new("F", (4, 4), n / 39 * 1.01), n % 2) for n in range(40)]

    def tokens():
        return [(x, x[0] % 2) for x in torch.randint(9, (300, 2))]

    def reader():
        return torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Flatten(), torch.nn.Linear(8, 2))

    def ragged():
        return [(torch.zeros(n + 1), n % 2) for n in range(9)]
"""


@pytest.mark.usefixtures("slow_rows")
def test_a_users_dataset_resumes_exactly_whatever_the_workers():
    write("mine.py", DATASETS)
    arguments = (
        "data=custom",
        "data._target_=mine.Noisy",
        "data.size=400",
        "epochs=2",
        "batch_size=16",
        "save_every=0",
    )
    whole = train(*arguments, "data.workers=0")
    assert whole.classes == ["a", "b", "c"] and whole.metrics["test/accuracy"] > 0.9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkit.training.recipe.MOST_STEPS_IN_CHUNK", 2)  # enough chunks to be worth workers
        stop_at(21, train, *arguments, "data.workers=2", "out=run")
    assert_identical(trainkit.resume("run", quiet=True), whole)
    assert whole.evaluate()["test/loss"] == whole.metrics["test/loss"]


def test_iterable_datasets_and_own_splits():
    write("mine.py", DATASETS)
    assert "different shapes" in refused("data=custom", "data._target_=mine.ragged")
    assert "needs 'size'" in refused("data=custom", "data._target_=mine.Noisy")
    run = train("data=custom", "data._target_=mine.both", "batch_size=16")
    assert run.metrics["val/r2"] > 0.95 and "test/r2" not in run.metrics
    assert run.predict(torch.ones(4) / 2) == pytest.approx([6], abs=1)


def test_a_dataset_of_pil_images_is_standardised_and_one_of_tokens_is_left_alone():
    write("mine.py", DATASETS)
    run = train("data=custom", "data._target_=mine.pictures", "model=lenet", "epochs=15", "batch_size=16")
    assert run.predict([Image.new("RGB", (20, 20), (shade, 0, 0)) for shade in (45, 205)]).tolist() == [0, 1]
    assert run.preprocess.center.flatten().tolist() == pytest.approx([125, 0, 0], abs=8)
    run = train(
        "data=custom", "data._target_=mine.tokens", "model=custom", "model._target_=mine.reader", "optim.lr=0.05"
    )
    assert run.predict(torch.tensor([[3, 8], [4, 8]])).tolist() == [1, 0]
    assert run.export("m.pt2").exists()


def test_a_datasets_deep_images_share_one_scale():
    write("mine.py", DATASETS)
    run = train("data=custom", "data._target_=mine.deep", "model=slnn", "epochs=1")
    assert run.preprocess.field.ranges == {"float32": pytest.approx([0, 1.01])}
    assert run.preprocess.center.item() == pytest.approx(127, abs=15)


def test_a_stream_whose_first_input_is_whole_is_not_rounded():
    write("mine.py", DATASETS)
    run = train("data=custom", "data._target_=mine.Halves", "epochs=1", "batch_size=1")
    assert run.preprocess.field.raw_dtype == "float64"
