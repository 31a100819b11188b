"""Reading tables as people save them."""

import datetime
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import customers, refused, train, write
from helpers import load_table as load
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.tables import dates, workbook
from trainkit.data.tables.cells import Cells
from trainkit.data.tables.files import read_file
from trainkit.data.tables.sheet import Expected, Reading
from trainkit.errors import Mistake


def frame_data(frame, target="churn", **options):
    frame.to_csv("t.csv", index=False)
    return load("t.csv", target, **options)


def types(data):
    return {column["name"]: column["type"] for column in data.description.inputs.columns}


def report(data):
    return "\n".join(data.report)


def text(frame=None, **options):
    return (customers() if frame is None else frame).to_csv(index=False, **options)


def dated(pattern):
    return customers().assign(joined=lambda f: pd.to_datetime(f.joined).dt.strftime(pattern))


def spliced(*lines):
    rows = text().splitlines()
    return "\n".join([*rows[:100], *lines, *rows[100:]])


SAVED = {
    "semicolons and decimal commas": lambda: text(sep=";", decimal=","),
    "quoted decimal commas": lambda: text(decimal=","),
    "tabs": lambda: text(sep="\t"),
    "pipes": lambda: text(sep="|"),
    "aligned with spaces": lambda: customers().to_string(index=False),
    "all quoted and padded": lambda: text(quoting=1).replace('","', '", "'),
    "padded": lambda: text().replace(",", " , "),
    "crlf": lambda: text().replace("\n", "\r\n"),
    "cr": lambda: text().replace("\n", "\r"),
    "bom": lambda: text().encode("utf-8-sig"),
    "utf-16": lambda: text(sep="\t").encode("utf-16"),
    "cp1252": lambda: text().encode("cp1252"),
    "title": lambda: "Churn report, Q3\n\n" + text(),
    "padded title": lambda: "Report,,,,,,,\nExported:,2024-01-01,,,,,,\n,,,,,,,\n" + text(),
    "sep line": lambda: "sep=;\n" + text(sep=";"),
    "empty rows": lambda: spliced("", ",,,,,,,", "  ") + "\n\n,,,,,,,\n",
    "second header": lambda: spliced("", "Northern region", text().splitlines()[0]),
    "footer": lambda: text() + "Total,1,2,,,,3,\n\nSource: the billing system,,,,,,,\n",
    "trailing separators": lambda: text().replace("\n", ",,\n"),
    "one more name": lambda: text().replace("\n", ",\n", 1),
    "one trailing separator": lambda: text().replace("Yes\n", "Yes,\n", 3),
    "letter case": lambda: (
        text().replace("basic", "BASIC", 20).replace(",No\n", ",no \n", 20).replace(",yes,", ",TRUE,")
    ),
    "thousands and currency": lambda: text(customers().assign(spend=lambda f: f.spend.map("${:,.2f}".format))),
    "european thousands": lambda: text(
        customers().assign(spend=lambda f: f.spend.map("{:,.2f} €".format)), sep=";"
    ).translate({44: ".", 46: ","}),
    "day first": lambda: text(dated("%d/%m/%Y")),
    "month first": lambda: text(dated("%m/%d/%y")),
    "dotted": lambda: text(dated("%d.%m.%Y")),
    "month names": lambda: text(dated("%B %d, %Y")),
    "short month names": lambda: text(dated("%d-%b-%y")),
    "midnight": lambda: text(dated("%Y-%m-%dT00:00:00Z")),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(way):
    clean, content = frame_data(customers()), SAVED[way]()
    Path("other.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    other = load("other.txt", "CHURN")
    assert (types(other), other.description.target.classes) == (types(clean), clean.description.target.classes)
    for name, split in clean.splits.items():
        torch.testing.assert_close(vars(other.splits[name]), vars(split), rtol=0, atol=0)


def test_parquet_and_workbooks_give_the_clean_result():
    clean = frame_data(customers())
    typed = customers().assign(joined=lambda f: pd.to_datetime(f.joined), paper=lambda f: f.paper == "yes")
    typed.astype({"plan": "category"}).to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        typed.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "Customers"
        typed[:50].to_excel(book, sheet_name="few", index=False)
    for path in ("t.parquet", "t.xlsx"):
        assert torch.equal(load(path).splits["train"].x, clean.splits["train"].x)
    assert len(load("t.xlsx", sheet="few").splits["train"].y) == 50
    book = openpyxl.load_workbook("t.xlsx")
    book["data"]["D9"] = "#DIV/0!"
    book.save("t.xlsx")
    with pytest.raises(Mistake, match="row 9: '#DIV/0!' in column 'rate'"):
        load("t.xlsx")


def test_types_are_inferred_and_useless_columns_reported():
    random = np.random.default_rng(0)
    frame = customers().assign(
        counter=range(1, 301),
        UserID=random.permutation(10**6)[:300],
        same=7,
        nothing=None,
        remark=[f"this one said {n} things to us" for n in range(300)],
        at=[f"{n % 24}:30" for n in range(300)],
        kids=random.choice(["0", "1", "2", "3+"], 300),
        heat_index=random.integers(0, 200, 300),
    )
    data = frame_data(frame, ignore="spend")
    assert types(data) == {
        "age": "number", "rate": "number", "joined": "date", "at": "time", "heat_index": "number",
        "plan": "category", "paper": "boolean", "kids": "category",
    }  # fmt: skip
    for entry in ("customer_id (id)", "counter (id)", "UserID (id)", "same (constant)", "nothing (empty)",
                  "spend (ignored)", "300 rows", "always guessing the majority"):  # fmt: skip
        assert entry in report(data)
    assert "1 text: remark" in report(data)
    overridden = types(frame_data(frame, types={"AGE": "category", "counter": "number"}))
    assert (overridden["age"], overridden["counter"]) == ("category", "number")


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([3, 10, 2], None, ["2", "3", "10"]),
        ([3, 10, 2], "regression", []),
        (range(21), None, []),
        ([0.5, 1.5], None, []),
        ([0.5, 1.5], "classification", ["0.5", "1.5"]),
        ([True, False], None, ["False", "True"]),
        (["NA", "EU", "AS"], None, ["AS", "EU", "NA"]),
        (["NA", "cat", "dog"], None, ["cat", "dog"]),
        (["AA", "Aa", "aa"], None, ["AA", "Aa", "aa"]),
        (["010", "10", "x"], None, ["010", "10", "x"]),
    ],
)
def test_the_task_follows_from_the_target(values, task, classes):
    assert (
        frame_data(customers().assign(churn=np.resize(list(values), 300)), task=task).description.target.classes
        == classes
    )


def test_everything_is_fitted_on_the_training_rows_alone():
    frame = customers()
    clean = frame_data(frame, "spend")
    held_out = torch.cat([clean.splits["val"].rows, clean.splits["test"].rows]).numpy()
    frame.loc[held_out, ["rate", "spend"]] += 1e4
    frame.loc[held_out[:9], ["plan", "age"]] = "secret", None
    assert frame_data(frame, "spend").description == clean.description
    assert clean.description.inputs.center[1] == pytest.approx(frame.rate[clean.splits["train"].rows.numpy()].median())


def test_gaps_are_counted_and_rows_with_no_target_dropped():
    frame = customers().astype(object)
    frame.loc[:7, "rate"] = ["", " ", "NA", "n/a", "NaN", "NULL", "?", "-200.0"]
    frame.loc[20:22, "churn"] = ["", "?", "unknown"]
    data = frame_data(frame, missing=["-200", "Unknown"])
    assert "gaps: rate 8" in report(data) and "dropped 3 rows with no target" in report(data)


def test_duplicates_stay_together_and_time_and_group_splits_hold():
    def rows(data, column):
        return [set(column.iloc[split.rows.numpy()]) for split in data.splits.values()]

    repeated = pd.concat([customers(100)] * 4).sample(frac=1, random_state=0)
    assert sum(map(len, rows(frame_data(repeated), repeated.customer_id))) == 100
    frame = customers().assign(shop=np.arange(300) % 25)
    assert sum(map(len, rows(grouped := frame_data(frame, split="group", split_by="shop"), frame.shop))) == 25
    assert "shop" not in types(grouped)
    early, middle, late = rows(frame_data(frame, split="time"), frame.joined)
    assert max(early) < min(middle) and max(middle) < min(late)


def test_labels_in_a_test_file_are_matched_or_named():
    test = customers(40, seed=1)
    test.assign(churn=test.churn.str.upper() + ".").iloc[:, ::-1].to_csv("test.csv", index=False)
    data = frame_data(customers(), test_path="test.csv")
    assert data.splits["test"].y.tolist() == (test.churn == "Yes").tolist()
    test.loc[5, "churn"] = "Maybe"
    test.to_csv("test.csv", index=False)
    with pytest.raises(Mistake, match=r"test\.csv, line 7: the label 'Maybe'"):
        load(test_path="test.csv")


def test_suspicious_columns_are_pointed_out_and_kept():
    frame = customers()
    assert "note" not in report(frame_data(frame))
    frame.loc[::10, "rate"] = -200
    data = frame_data(frame.assign(left=frame.churn.map({"Yes": "gone", "No": "here"})))
    assert "-200 looks like a code for missing in rate" in report(data) and "left gives the target away" in report(data)
    assert "left" in types(data)
    assert "age, rate give the target away" in report(frame_data(frame.assign(total=frame.age + frame.rate), "total"))


def test_a_line_with_a_missing_separator_is_skipped_and_named():
    write("t.csv", spliced("C9,31,2.5 basic,yes,2021-05-05,3,No"))
    data = load()
    assert len(data.splits["train"].y) == 300 and "8 cells: line 101" in report(data)


def test_a_file_with_no_header_has_numbered_columns():
    write("t.data", text(header=False))
    assert len(load("t.data", "column8").splits["train"].y) == 300
    with pytest.raises(Mistake, match="seems to have no header"):
        load("t.data")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: spliced("C9,31,12x,basic,yes,2021-05-05,3,No"), "line 101: '12x' in column 'rate' is not a finite"),
        (lambda: spliced("C9,31,inf,basic,yes,2021-05-05,3,No"), "line 101: 'inf'"),
        (lambda: spliced('C9,31,"1,5",basic,yes,2021-05-05,3,No'), "line 101: '1,5'"),
        (
            lambda: spliced("C9,31,1,basic,yes,2021-02-30,3,No"),
            "line 101: '2021-02-30' in column 'joined' is not a date",
        ),
        (lambda: spliced('C9,31,1,"basic,yes,2021-05-05,3,No'), "line 101: a quote is opened"),
        (lambda: spliced('C9,31,1,basic,yes,2021-05-05,3,"No'), "line 101: a quote is opened"),
        (lambda: spliced(*["C9,31,1,basic"] * 9), "the header has 8 cells, but line 101 has 4"),
        (lambda: text(dated("01/%m/%Y")), "Set data.dayfirst"),
        (
            lambda: "a;churn\n" + "".join(f"{n}.{n:03d};{n % 2}\n" for n in range(1, 50)),
            "line 2: '1.001' in column 'a' could",
        ),
        (lambda: text().replace("churn", "Churned"), "Did you mean 'Churned'?"),
        (lambda: text(customers().assign(churn="No")), "nothing to learn"),
        (lambda: text(customers().assign(churn=lambda f: f.customer_id)), "Is it the right column?"),
        (lambda: text(customers()[["customer_id", "churn"]]), "no column to learn from"),
        (lambda: text()[: text().index("\n") + 1], "no rows"),
        (lambda: "\n\n", "is empty"),
        (lambda: ("город,churn\n" + "Это длинное название города,да\n" * 50).encode("cp1251"), "data.encoding"),
        (lambda: (",".join(f"c{n}" for n in range(10_001)) + "\n") * 2, "the limit is 10,000"),
    ],
)
def test_what_cannot_be_read_is_named(content, words):
    content = content()
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(Mistake) as caught:
        load()
    assert words in str(caught.value)


def test_oversized_input_is_refused_before_it_is_unpacked(monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "churn", 1
    book.save("far.xlsx")
    monkeypatch.setattr(workbook, "MAX_BYTES", 1 << 20)
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2 << 20))
    for path in ("far.xlsx", "bomb.xlsx"):
        with pytest.raises(Mistake, match="larger than a workbook may be"):
            load(path)


@given(st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_read_back_in_any_style(values, marks):
    written = [f"{value:,}".translate({44: marks[0], 46: marks[1]}) for value in values]
    cells = Cells(pa.chunked_array([written]), [])
    found, unreadable = cells.numbers(cells.mark)
    assert (found.tolist(), len(unreadable)) == ([float(value) for value in values], 0)


@given(
    st.datetimes(datetime.datetime(1971, 1, 1), datetime.datetime(2068, 1, 1)),
    st.sampled_from(["%Y-%m-%d %H:%M:%S", "%d/%m/%y %I:%M:%S %p", "%a, %d %b %Y %H.%M.%S", "%Y/%m/%dT%H:%M:%S+02:00"]),
)
def test_dates_read_back_in_any_style(moment, pattern):
    parts = dates.date_parts(dates.read_dates(pa.array([moment.strftime(pattern)]), 2069).day_first)
    days, hour = (moment - datetime.datetime(1970, 1, 1)).days, moment.hour + moment.minute / 60 + moment.second / 3600
    assert [part[0] for part in parts.values()] == pytest.approx(
        [days, moment.timetuple().tm_yday, moment.weekday(), hour]
    )


def test_large_numbers_that_differ_little_are_still_learned():
    x = np.random.default_rng(0).random(300) * 10
    pd.DataFrame({"x": 1.7e12 + x, "y": 5e11 + 2 * x}).to_csv("t.csv", index=False)
    assert train("data=table", "data.path=t.csv", "data.target=y", "epochs=20").metrics["test/r2"] > 0.98


@pytest.mark.parametrize("value", [7.5, "same"])
def test_a_target_with_one_value_is_refused(value):
    customers().assign(spend=value).to_csv("t.csv", index=False)
    assert "nothing to learn" in refused("data=table", "data.path=t.csv", "data.target=spend")


@pytest.mark.parametrize("encoding", ["utf_8", "cp1252", "utf_16"])
def test_one_late_word_of_a_long_file_shows_its_encoding(encoding):
    lines = ["place,y", *[f"{'plain ' * 30},1"] * 20_000, "Größe in München,0"]
    Path("t.csv").write_text("\n".join(lines), encoding)
    assert read_file(Path("t.csv"), Reading(), Expected(["y"])).columns["place"][-1].as_py() == "Größe in München"
