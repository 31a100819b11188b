"""MNIST, Fashion-MNIST and CIFAR-10: downloaded once, or read from a folder that the user names."""

import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkit.data.assemble import Arrays, assemble
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.fields import Classes, Image
from trainkit.data.idx import idx_pairs, read_idx
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake, listing
from trainkit.files import cache_folder


@dataclass
class Source:
    name: str
    url: str
    md5: dict[str, str]
    classes: list[str]

    def description(self, image: Image) -> Description:
        return Description("images", image, Classes(classes=self.classes, by_number=True))

    def folder(self, path: str | None) -> Path:
        """The user's folder, unchecked because copies are often recompressed; or else a checked download."""
        if path is not None:
            if not Path(path).exists():
                raise Mistake(f"data.path: {path} does not exist.")
            return Path(path)
        import pooch

        folder = cache_folder() / self.name
        for name, md5 in self.md5.items():
            try:
                pooch.retrieve(self.url + name, f"md5:{md5}", name, folder, progressbar=sys.stderr.isatty())
            except (OSError, ValueError) as error:
                cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
                raise Mistake(
                    f"cannot download {self.url + name} ({cause}). "
                    f"To use a local copy, set data.path to a folder with {listing(self.md5)}."
                ) from None
        return folder


IDX_FILES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        IDX_FILES[0]: "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        IDX_FILES[1]: "d53e105ee54ea40749a09fcbcd1e9432",
        IDX_FILES[2]: "9fb629c4189551a2d022fa330f9573f3",
        IDX_FILES[3]: "ec29112dd5afa0611ce80d1b7f02629c",
    },
    list("0123456789"),
)
FASHION_MNIST = Source(
    "fashion_mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        IDX_FILES[0]: "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        IDX_FILES[1]: "25c81989df183df01b3e8a0aad5dffbe",
        IDX_FILES[2]: "bef4ecab320f06d8554ea6380940ec79",
        IDX_FILES[3]: "bb300cfdad3c16e7a12a480ee83cd310",
    },
    ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"],
)
CIFAR10 = Source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},  # the binary version needs no pickle
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
)
CIFAR_FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
CIFAR_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


def mnist(splitter: Splitter, path: str | None = None) -> Data:
    return _idx_set(MNIST, splitter, path)


def fashion_mnist(splitter: Splitter, path: str | None = None) -> Data:
    return _idx_set(FASHION_MNIST, splitter, path)


def _idx_set(source: Source, splitter: Splitter, path: str | None) -> Data:
    folder = source.folder(path)
    pairs = idx_pairs(folder) if folder.is_dir() else {}
    given = {}
    for split, stem in (("train", "train"), ("test", "t10k")):
        if len(pairs.get(stem, ())) < 2:
            raise Mistake(
                f"{folder} has no {stem}-images and {stem}-labels files. It needs {listing(IDX_FILES)}, "
                "gzipped or not. For a single pair of idx files, use data=arrays."
            )
        x, y = read_idx(pairs[stem]["images"]), read_idx(pairs[stem]["labels"])
        if x.shape[1:] != (28, 28) or y.shape != x.shape[:1] or y.max(initial=0) > 9:
            raise Mistake(f"{folder} does not hold {source.name}: 28x28 images, each with a label from 0 to 9.")
        given[split] = x[:, None], y.astype(np.int64)
    return assemble(source.name, source.description(Image([1, 28, 28], "uint8", pad=2)), given, splitter)


def cifar10(splitter: Splitter, path: str | None = None) -> Data:
    place = CIFAR10.folder(path)
    content = _cifar_files(place)
    given: dict[str, Arrays] = {}
    for split, names in CIFAR_FILES.items():
        for name in names:
            if not content.get(name) or len(content[name]) % CIFAR_RECORD:
                raise Mistake(f"{place} has no whole {name}. It needs CIFAR-10's binary version, packed or not.")
        records = np.frombuffer(b"".join(content.pop(name) for name in names), np.uint8).reshape(-1, CIFAR_RECORD)
        given[split] = records[:, 1:].reshape(-1, 3, 32, 32).copy(), records[:, 0].astype(np.int64)
    return assemble("cifar10", CIFAR10.description(Image([3, 32, 32], "uint8")), given, splitter)


def _cifar_files(place: Path) -> dict[str, bytes]:
    if unpacked := [*place.glob("*_batch*.bin"), *place.glob("*/*_batch*.bin")]:
        return {path.name: path.read_bytes() for path in unpacked}
    archive = place if place.is_file() else next(place.glob("cifar-10-binary.tar*"), None)
    if archive is None:
        return {}
    wanted = {name for names in CIFAR_FILES.values() for name in names}
    try:
        with tarfile.open(archive, "r|*") as members:
            return {
                Path(member.name).name: file.read(10_000 * CIFAR_RECORD)
                for member in members
                if Path(member.name).name in wanted and (file := members.extractfile(member))
            }
    except (OSError, EOFError, tarfile.TarError) as error:
        raise Mistake(f"cannot read {archive}: {error}.") from None
