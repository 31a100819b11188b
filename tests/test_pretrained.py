"""model=pretrained, on tiny backbones."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_resumes, refused, tickets, train, weights, write_photos
from PIL import Image
from test_media import labelled_photos, standalone

import trainkit
from trainkit.data.fields import Frozen
from trainkit.data.fields.media import Place
from trainkit.data.media.backbones import ImageBackbone, TextBackbone
from trainkit.data.media.items import Items

HERE = Place(torch.device("cpu"), "32", quiet=True)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("trainkit.data.media.cache.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each call of a backbone."""
    found = []
    for kind in (TextBackbone, ImageBackbone):
        monkeypatch.setattr(kind, "forward", lambda self, x, run=kind.forward: found.append(len(x)) or run(self, x))
    return found


def on_text(hub, count=150):
    tickets(count)[["message", "team"]].to_csv("t.csv", index=False)
    return "data=table", "data.path=t.csv", "data.target=team", "model=pretrained", f"model.text={hub}/bert"


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_a_texts_features_are_those_of_a_plain_loop_and_a_long_one_is_counted(hub, pooling):
    import transformers

    folder = Path(shutil.copytree(hub / "bert", "bert")).absolute()
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_cls_token": pooling == "cls", "pooling_mode_mean_tokens": pooling == "mean"}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    texts, part = ["my late parcel", "help " * 22, "help " * 23, "a", None], Frozen("t", "text", source=str(folder))
    found = part._features(Items("text", texts), HERE)
    model, tokenizer = (kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    for row, text in zip(found, texts[:-1]):
        states = model(**tokenizer(text, truncation=True, max_length=24, return_tensors="pt"))[0][0].detach()
        np.testing.assert_allclose(row, states[0] if pooling == "cls" else states.mean(0), atol=1e-5)
    assert not found[-1].any() and part.notes() == ["t: 1 of 5 texts are cut at 24 tokens"]


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_an_images_features_are_those_of_a_plain_loop(hub, name):
    import transformers

    files = sorted(Path(write_photos("photos", count=2)).glob("*/*"))
    part = Frozen("p", "image", source=str(hub / name))
    found = part._features(Items("image", files), HERE)
    x = part.reader.own([Image.open(file) for file in files], return_tensors="pt")
    output = transformers.AutoModel.from_pretrained(hub / name)(**x)
    wanted = output.last_hidden_state[:, 0] if name == "vit" else output.pooler_output.flatten(1)
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-4)


def test_features_are_computed_once_by_content_and_an_interrupted_pass_goes_on(hub, passes, monkeypatch):
    job = *on_text(hub), "epochs=20"
    monkeypatch.setattr("trainkit.data.fields.backbone.TEXTS_AT_ONCE", 50)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        real = TextBackbone.forward
        patch.setattr(TextBackbone, "forward", lambda self, x: real(self, x) if len(passes) < 2 else stop())
        train(*job)
    run = train(*job)
    assert sum(passes) == pd.read_csv("t.csv").message.nunique() and run.metrics["val/accuracy"] > 0.7
    assert "compiled engine" in (run.path / "train.log").read_text()
    assert not any("backbone" in name for name in weights(run))
    passes.clear()
    assert_resumes(3, *job, "folds=2")
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"] and len(run.predict("t.csv")) == 150 and not passes
    train(*job, "precision=bf16", "epochs=1")
    assert passes
    for file in Path("cache/features").glob("*.sqlite"):
        file.write_bytes(b"damaged" * 100)
    assert run.evaluate()["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-3)


def stop():
    raise KeyboardInterrupt


def test_a_run_finds_its_backbone_elsewhere_but_takes_no_other(hub, cli):
    shutil.copytree(hub / "bert", "mine")
    run = train(*on_text(hub, 60), "model.text=mine", "epochs=1")
    wanted = run.probabilities("t.csv")
    shutil.move("mine", "moved")
    assert "is not a folder" in cli("predict", run.path, "t.csv")[2]
    assert np.array_equal(trainkit.load(run.path).probabilities("t.csv", "model.text=moved"), wanted)
    assert trainkit.resume(run.path, "model.text=moved", "epochs=2", quiet=True).metrics["epoch"] == 2
    Path("moved/config.json").write_text(Path("moved/config.json").read_text() + " ")
    assert "other files than the run was trained with" in cli("evaluate", run.path)[2]


def test_a_folder_of_photos_trains_predicts_explains_and_exports(hub, cli):
    job = (
        "data=images",
        f"data.path={write_photos('photos', count=10)}",
        "model=pretrained",
        f"model.image={hub}/resnet",
    )
    assert "a frozen backbone sees each photo once" in refused(*job, "data.augment=flip")
    run, files = train(*job, "epochs=60"), sorted(Path(write_photos("new", count=2, seed=1)).glob("*/*"))
    assert list(run.predict("new")) == list(run.predict([*map(Image.open, files)])) == [f.parent.name for f in files]
    assert "wrote" in cli("explain", run.path, "new")[1]
    np.testing.assert_allclose(standalone()(run.export(), files), run.probabilities(files), atol=1e-3)


@pytest.mark.parametrize("finetune", ["false", "true"])
def test_text_images_and_numbers_mix_and_the_export_holds_the_backbones(hub, finetune):
    frame = labelled_photos(count=20).join(tickets(60))
    frame = frame.assign(y=frame.red + frame.cost, message=frame.message.mask(frame.index == 1))
    frame.astype({"id": str}).assign(id=frame.id.astype(str).mask(frame.index == 2))[
        ["id", "message", "hours", "y"]
    ].to_csv("data/t.csv", index=False)
    job = "data=table", "data.path=data/t.csv", "data.target=y", "model=pretrained", f"model.finetune={finetune}"
    run = train(*job, f"model.text={hub}/bert", f"model.image={hub}/vit")
    assert run.metrics["val/r2"] > 0.5 and next(iter(run.explain().importance)) == "id"
    found = standalone()(run.export(), "data/t.csv", "data/train_images") if finetune == "true" else None
    if found is None:
        assert len(torch.export.load(run.export("m.pt2")).graph_signature.user_inputs) == 3
    else:
        np.testing.assert_allclose(found[:, 0], run.predict("data/t.csv"), rtol=1e-3)


def test_fine_tuning_starts_from_a_trained_head_moves_the_backbone_slowly_and_resumes(hub):
    job = *on_text(hub), "model.finetune=true", "epochs=2"
    first = weights(train(*job, "optim.lr=1e-12"))
    run = assert_resumes(3, *job)
    assert run.metrics["val/accuracy"] > 0.7
    moved = {name: float((value - first[name]).abs().max()) for name, value in weights(run).items()}
    of_backbone = max(change for name, change in moved.items() if name.startswith("backbone"))
    assert 0 < 5 * of_backbone < moved["layers.0.weight"]
    assert run.evaluate()["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-5)


def test_what_cannot_be_loaded_safely_or_at_all_is_refused_with_what_to_do(hub, monkeypatch):
    job = on_text(hub, 40)
    shutil.copytree(hub / "bert", "pickled")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    assert "as safetensors" in refused(*job, "model.text=pickled")
    shutil.copytree(hub / "bert", "coded")
    Path("coded/evil.py").write_text("open('ran', 'w')")
    own = {"model_type": "evil", "auto_map": {"AutoConfig": "evil.Config", "AutoModel": "evil.Model"}}
    Path("coded/config.json").write_text(json.dumps(own))
    assert "code of its own" in refused(*job, "model.text=coded") and not Path("ran").exists()
    assert "does not take text" in refused(*job, f"model.text={hub}/vit")
    assert "this run has no images" in refused(*job, f"model.image={hub}/vit")
    assert "names images in data.image_root" in refused(*job, f"data.image_root={hub}")
    assert "needs photos, or a table with" in refused("data=curve", "model=pretrained")

    def offline(name, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert "set model.text=FOLDER" in refused(*job, "model.text=some/name")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers" in refused(*job)
