"""Photos and text, as whole processes that start with an empty cache: scores, seconds and peak memory."""

import argparse
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import samples
from harness import HERE, TRAINKIT, run

from trainkit.config.sources import shipped

PARTS = ["flowers", "banking", "tuned", "labels", "large"]
PRETRAINED, BACKBONES = "model=pretrained", shipped("model")["pretrained"]
rows: list[list[str]] = []


def measured(label: str, *job: object, score: str = "test/accuracy", again: bool = False) -> harness.Done:
    if not again:
        shutil.rmtree("cache/features", ignore_errors=True)
    done = run(*TRAINKIT, *job, TRAINKIT_CACHE="cache")
    rows.append([label, f"{score} {done.metrics[score]:.4f}", f"{done.seconds:.1f}", f"{done.megabytes:,.0f}"])
    return done


def features_alone(kind: str, who: str, files: list[str]) -> None:
    """In a process of its own. It prints the seconds from the first input to the last feature, loading included."""
    import torch
    import transformers
    from PIL import Image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    from trainkit.data.fields import Frozen
    from trainkit.data.fields.media import Place
    from trainkit.data.media import hub
    from trainkit.data.media.items import Items

    values = list(map(Path, files)) if kind == "image" else pd.read_csv(files[0]).text.tolist()
    folder, start = hub.locate(BACKBONES[kind], kind).folder, time.perf_counter()
    if who == "trainkit":
        part = Frozen("input", kind, source=BACKBONES[kind])
        part.learn(Items(kind, values), np.arange(len(values)), Place(torch.device("cpu"), "32", quiet=True))
    else:
        model = transformers.AutoModel.from_pretrained(folder)
        read = (AutoImageProcessor if kind == "image" else transformers.AutoTokenizer).from_pretrained(folder)
        values = values if kind == "image" else sorted(values, key=len)
        with torch.inference_mode():
            for batch in (values[first : first + 32] for first in range(0, len(values), 32)):
                options = {} if kind == "image" else {"padding": True, "truncation": True}
                batch = [Image.open(file).convert("RGB") for file in batch] if kind == "image" else batch
                model(**read(batch, return_tensors="pt", **options))
    print(time.perf_counter() - start)


def against_a_loop(kind: str, files: list[Path], rounds: int = 2) -> None:
    def one(who: str) -> float:
        shutil.rmtree("alone", ignore_errors=True)
        return float(run(sys.executable, __file__, "--alone", kind, who, *files, TRAINKIT_CACHE="alone").out)

    found = harness.interleave({who: lambda who=who: one(who) for who in ("trainkit", "plain")}, rounds)
    ratios = [theirs / ours for ours, theirs in zip(*found.values())]
    seconds = f"{statistics.median(found['trainkit']):.1f}"
    rows.append([f"{kind} features alone", f"{harness.spread(ratios)}× a plain loop's speed", seconds, ""])


def flowers(folder: Path) -> None:
    job = "data=images", f"data.path={folder / 'images/flowers'}", PRETRAINED
    measured("flowers, frozen", *job)
    measured("the same again", *job, again=True)
    against_a_loop("image", sorted((folder / "images/flowers").rglob("*.jpg"))[::6])


def on_banking(folder: Path) -> list[str]:
    files = [
        f"data.{key}={folder}/text/banking77_{split}.csv" for key, split in (("path", "train"), ("test_path", "test"))
    ]
    return ["data=table", *files, "data.target=category"]


def banking(folder: Path) -> None:
    measured("Banking77, no download", *on_banking(folder))
    measured("Banking77, frozen", *on_banking(folder), PRETRAINED)
    measured("the same again", *on_banking(folder), PRETRAINED, again=True)
    against_a_loop("text", [folder / "text/banking77_test.csv"])


def tuned(folder: Path) -> None:
    measured("Banking77, fine-tuned", *on_banking(folder), PRETRAINED, "model.finetune=true")


def labels(folder: Path) -> None:
    """The rival gets every row outside the test split, and the C of three that is best on the test split itself."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_union

    file = folder / "text/nlupp_banking.csv"
    frame = pd.read_csv(file)
    y = frame.intents.fillna("").str.get_dummies(";").to_numpy()
    for seed in range(3):
        job = (
            "data=table",
            f"data.path={file}",
            "data.target=intents",
            "data.task=multilabel",
            f"data.split_seed={seed}",
        )
        done = measured(f"NLU++, frozen, split {seed}", *job, PRETRAINED, score="test/f1", again=bool(seed))
        test = np.isin(np.arange(len(y)), np.load(done.folder / "splits.npz")["test"])
        kinds = {"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}
        terms = make_union(*(TfidfVectorizer(sublinear_tf=True, **kind) for kind in kinds)).fit(frame.text[~test])
        x = terms.transform(frame.text)
        rivals = (OneVsRestClassifier(LogisticRegression(C=c, solver="liblinear")) for c in (1, 10, 100))
        best = max(f1_score(y[test], each.fit(x[~test], y[~test]).predict(x[test]), average="micro") for each in rivals)
        rows[-1][1] += f"; TF-IDF {best:.4f}"


def large(folder: Path) -> None:
    sys.path.append(str(HERE.parent / "tests"))
    import backbones
    from helpers import tickets

    tiny = backbones.build(Path("tiny").absolute())
    frame = tickets(100_000)[["message", "team"]]
    frame.assign(message=frame.message + " " + frame.index.astype(str)).to_csv("texts.csv", index=False)
    job = "data=table", "data.path=texts.csv", "data.target=team"
    measured("100,000 texts, a tiny backbone", *job, PRETRAINED, f"model.text={tiny}/bert")
    job = "data=images", f"data.path={samples.write_photos('photos', 20_000)}"
    measured("20,000 photos, a tiny backbone", *job, PRETRAINED, f"model.image={tiny}/vit")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--alone"]:
        sys.exit(features_alone(sys.argv[2], sys.argv[3], sys.argv[4:]))
    parser = argparse.ArgumentParser(description=__doc__)
    about = "has images/flowers/{train,test}, and in text/: banking77_train.csv, banking77_test.csv, nlupp_banking.csv"
    parser.add_argument("folder", type=os.path.abspath, help=about)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    with harness.scratch():
        for part in given.only:
            globals()[part](Path(given.folder))
            harness.table(part, ["", "score", "seconds", "peak MB"], rows)
            rows.clear()
