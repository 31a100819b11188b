"""Evaluate, predict and export."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import TINY, bars, customers, train, write, write_mnist, write_photos
from PIL import Image

import trainkit
from trainkit.jobs import export


def table_run(target="churn", frame=None, *overrides):
    (customers() if frame is None else frame).to_csv("train.csv", index=False)
    return train("data=table", "data.path=train.csv", f"data.target={target}", "epochs=12", *overrides)


def predicted(cli, *arguments):
    status, out, err = cli("predict", *arguments)
    assert status == 0, err
    return pd.read_csv(io.StringIO(out), keep_default_na=False, skip_blank_lines=False)


def test_predict_agrees_with_evaluate_and_needs_only_the_folder(cli):
    run = table_run()
    assert json.loads(cli("evaluate", run.path, "--json")[1]) == {k: v for k, v in run.metrics.items() if "test/" in k}
    shutil.move(run.path, "moved")
    Path("train.csv").rename("renamed.csv")
    assert "data.path=NEW" in cli("evaluate", "moved")[2]
    assert cli("evaluate", "moved", "data.path=renamed.csv")[0] == 0

    new = customers(80, seed=1)
    new.to_csv("labelled.csv", index=False)
    new.drop(columns="churn").iloc[:, ::-1].assign(extra=1).rename(columns=str.upper).to_csv(
        "new.csv", sep=";", decimal=",", index=False
    )
    rows = predicted(cli, "moved", "new.csv")
    assert list(rows) == ["CUSTOMER_ID", "prediction", "p_No", "p_Yes"]
    assert rows.CUSTOMER_ID.tolist() == new.customer_id.tolist()
    accuracy = json.loads(cli("evaluate", "moved", "labelled.csv", "--json")[1])["test/accuracy"]
    assert (rows.prediction == new.churn).mean() == pytest.approx(accuracy) and accuracy > 0.85
    run = trainkit.load("moved")
    assert run.predict(new).tolist() == run.predict(new.to_dict("records")).tolist() == rows.prediction.tolist()
    np.testing.assert_allclose(run.probabilities(new), rows[["p_No", "p_Yes"]], atol=1e-6)
    assert run.predict(new.iloc[3]).tolist() == [rows.prediction[3]]


@pytest.mark.draws
def test_values_come_in_the_targets_own_units(cli):
    run, new = table_run("[spend,age]"), customers(50, seed=1)
    new.to_csv("new.csv", index=False)
    rows = predicted(cli, run.path, "new.csv")
    errors = rows[["prediction_spend", "prediction_age"]].to_numpy() - new[["spend", "age"]].to_numpy()
    assert np.abs(errors).mean() == pytest.approx(run.evaluate(new)["test/mae"])
    assert np.abs(errors[:, 0]).mean() < 0.3 * new.spend.std()


def test_gaps_and_unseen_values_work_and_unreadable_ones_do_not(cli):
    run, new = table_run(), customers(4, seed=1).astype(object)
    new.loc[0, ["age", "plan", "joined"]] = None
    new.loc[1, ["plan", "paper", "rate"]] = "gold", "maybe", 1e300
    assert np.isfinite(run.probabilities(new)).all()
    lines = new.to_csv(index=False).splitlines()
    write("new.csv", "\n".join([*lines[:3], "C7,40,basic", *lines[3:]]))
    assert [bool(label) for label in predicted(cli, run.path, "new.csv").prediction] == [True, True, False, True, True]
    assert run.predict("new.csv")[2] is None
    new.loc[2, "rate"] = "lots"
    new.to_csv("new.csv", index=False)
    assert "line 4: 'lots' in column 'rate'" in cli("predict", run.path, "new.csv", "-o", "out.csv")[2]
    assert not Path("out.csv").exists()
    assert cli("predict", run.path, "new.csv", "data.missing=[lots]", "-o", "out.csv")[0] == 0
    assert "would be lost" in cli("predict", run.path, "new.csv", "-o", "new.csv")[2]
    with pytest.raises(trainkit.Mistake, match="no column 'age'"):
        run.predict(new.drop(columns="age"))


def test_one_row_is_read_as_the_training_file_was():
    frame = customers().assign(joined=lambda f: pd.to_datetime(f.joined).dt.strftime("%d/%m/%Y"))
    run, row = table_run("spend", frame), frame[:1]
    assert run.predict(row.assign(joined="03/04/2021")) == run.predict(row.assign(joined="2021-04-03"))
    assert run.predict(row.assign(joined="03/04/2021")) != run.predict(row.assign(joined="2021-03-04"))


@pytest.mark.draws
def test_formulas_are_written_as_text_and_numbers_are_not(cli):
    frame = customers().assign(churn=lambda f: f.churn.map({"Yes": "=1+1", "No": "-5"}))
    run = table_run("churn", frame)
    frame.assign(customer_id=["@cmd", 'a,"b"', "-7"] * 100).to_csv("new.csv", index=False)
    rows = predicted(cli, run.path, "new.csv")
    assert set(rows.prediction) == {"'=1+1", "-5"} and rows.customer_id[:3].tolist() == ["'@cmd", 'a,"b"', "-7"]


def test_images_as_files_folders_and_arrays(cli):
    run = train("data=images", f"data.path={write_photos('p')}", "epochs=15", "batch_size=8")
    write_photos("new", ["red", "green"], 2, seed=1)
    rows = predicted(cli, run.path, "new")
    assert rows.file.tolist() == ["green/0.JPG", "green/1.png", "red/0.JPG", "red/1.png"]
    assert rows.prediction.tolist() == ["green", "green", "red", "red"]
    assert predicted(cli, run.path, "new/red/1.png").p_red[0] == pytest.approx(rows.p_red[3])
    assert run.evaluate("new")["test/accuracy"] == 1
    image = Image.open("new/red/1.png").resize(run.preprocess.field.raw_shape[1:])
    assert run.predict(image).tolist() == run.predict(np.asarray(image)).tolist() == ["red"]
    with pytest.raises(trainkit.Mistake, match="Multiply it by 255"):
        run.predict(np.asarray(image) / 255)
    with pytest.raises(trainkit.Mistake, match="rows of shape"):
        run.predict(np.zeros((2, 5)))


def test_mnist_takes_its_own_unpadded_images(cli):
    run = train("data=mnist", f"data.path={write_mnist('copy')}", "batch_size=16")
    x, y = bars(50, seed=1)
    assert (run.predict(x) == y).mean() == run.metrics["test/accuracy"] > 0.9
    assert run.evaluate("copy") == run.evaluate((x, y)) == run.evaluate()
    outputs = run.model(run.preprocess(torch.from_numpy(x[:, None])))
    assert outputs.argmax(1).tolist() == run.predict(np.pad(x, [(0, 0), (2, 2), (2, 2)])).tolist()


def test_an_onnx_table_model_works_from_its_metadata_alone(cli):
    run = table_run("churn", None, "data.ignore=joined")
    assert cli("export", run.path) == (
        0,
        f"outputs/{run.path.name}/model.onnx\n",
        "checked against the original at batch sizes 1 and 7\n",
    )
    session = onnxruntime.InferenceSession(run.path / "model.onnx")
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    new = customers(13, seed=1)
    new.loc[0, "rate"] = np.nan
    raw = new.assign(paper=new.paper.map({"yes": "true", "no": "false"}))
    for name, vocabulary in about["vocabularies"].items():
        raw[name] = [vocabulary.index(value.casefold()) for value in raw[name]]
    (probabilities,) = session.run(None, {"input": raw[about["inputs"]].to_numpy(np.float32)})
    np.testing.assert_allclose(probabilities, run.probabilities(new), atol=1e-5)
    assert about["classes"] == ["No", "Yes"]
    assert b"site-packages" not in (run.path / "model.onnx").read_bytes()


def test_a_pt2_model_runs_without_trainkit():
    run, x = train("epochs=1"), np.random.default_rng(0).integers(0, 255, (5, 1, 32, 32), np.uint8)
    np.save("x.npy", x)
    code = (
        "import sys, numpy, torch; sys.modules['trainkit'] = None; model = torch.export.load('m.pt2').module();"
        "numpy.save('p.npy', model(torch.from_numpy(numpy.load('x.npy')).float()).detach())"
    )
    run.export("m.pt2")
    subprocess.run([sys.executable, "-c", code], check=True)
    np.testing.assert_allclose(np.load("p.npy"), run.probabilities(x), atol=1e-5)


def test_an_export_that_differs_is_not_written_and_a_missing_extra_is_named(cli, monkeypatch):
    run = train(*TINY)
    monkeypatch.setitem(export.WRITERS, "pt2", lambda *_: (b"", lambda x: np.full((len(x), 10), 0.1)))
    status, _, err = cli("export", run.path, "--format", "pt2")
    assert status == 1 and "does not give the original's answers" in err and not list(run.path.glob("model.*"))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, err = cli("export", run.path)
    assert status == 2 and "pip install 'onnx" in err


def test_a_table_run_takes_arrays_records_and_arrow_tables():
    frame = customers()[["age", "rate", "spend"]]
    run = table_run("spend", frame)
    new = frame.drop(columns="spend")[:9]
    np.save("new.npy", new.to_numpy())
    expected = run.predict(new)
    for source in (new.to_numpy(), torch.tensor(new.to_numpy()), "new.npy", new.to_dict("records"), pa.table(new)):
        np.testing.assert_array_equal(run.predict(source), expected)
    assert run.predict([*map(float, new.iloc[0])]) == pytest.approx(expected[:1])
    with pytest.raises(trainkit.Mistake, match="needs 2 columns, in this order: age, rate"):
        run.predict(frame.to_numpy())


def test_a_new_file_may_be_read_with_other_settings_or_lack_a_header():
    frame = customers()[["spend", "age", "rate"]]
    frame.to_csv("bare.csv", index=False, header=False)
    frame[["age", "rate"]].to_csv("new.csv", index=False, header=False)
    frame.assign(rate="none").to_csv("gaps.csv", index=False, header=False)
    run = train("data=table", "data.path=bare.csv", "data.target=column1", "epochs=2")
    np.testing.assert_array_equal(run.predict("new.csv"), run.predict("bare.csv"))
    gaps = {"column2": frame.age, "column3": frame.rate * np.nan}
    np.testing.assert_array_equal(run.predict("gaps.csv", "data.missing=none"), run.predict(gaps))


def test_a_folder_with_splits_is_scored_on_its_test_images_also_from_disk(monkeypatch):
    write_photos("photos/train")
    write_photos("photos/test", count=3, seed=1)
    run = train("data=images", "data.path=photos", "model=lenet", "epochs=2")
    monkeypatch.setattr("trainkit.data.decode.IN_MEMORY_BYTES", 0)
    assert run.evaluate("photos") == pytest.approx(run.evaluate())


def test_full_width_letters_are_the_same_category():
    run, new = table_run(), customers(20, seed=1)
    wide = new.replace({"plan": {"plus": "ｐｌｕｓ", "basic": "ＢＡＳＩＣ"}})
    np.testing.assert_array_equal(run.probabilities(wide), run.probabilities(new))
