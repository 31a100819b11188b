"""No row is lost and no two labels merge on a guess; and what is written is read back."""

import bz2
import csv
import datetime
import gzip
import io
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import customers, load_table, write
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from pyarrow import parquet

from trainkit.data.tables import files
from trainkit.data.tables.encode import encode
from trainkit.data.tables.sheet import Expected, Reading
from trainkit.errors import Mistake


def numbers(count=120, seed=0, **more):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": random.normal(size=count).round(3), "b": random.normal(size=count).round(3)})
    columns = {"y": ["hi", "lo"]} | more
    return frame.assign(**{name: np.resize(values, count) for name, values in columns.items()})


def data_of(frame, **options):
    frame.to_csv("t.csv", index=False)
    return load_table("t.csv", "y", **options)


def raw(data, source):
    """The rows that `predict` would give the model."""
    return encode(data.description, Path(source) if isinstance(source, str) else source, labelled=False).x


def all_rows(data):
    return data.splits["train"].x.numpy()


def types(data):
    return {column["name"]: column["type"] for column in data.description.inputs.columns}


def report(data):
    return "\n".join(data.report)


@pytest.mark.parametrize(
    "labels",
    [
        ["T", "N", "Y", "F"], ["Y", "N", "F"], ["0", "1", "Y", "N"], ["10", "100", "1,000", "10,000", "100,000"],
        ["1", "1.000", "2.500"], ["NA", "EMEA", "APAC", "LATAM"], ["Na", "Mg", "Ca", "K"], ["mW", "MW", "kWh"],
        ["AaBb", "aaBb", "AABB"], ["CM7", "Cm7", "C", "c"], ["250", "250.0", "250.00", "V58"],
    ],
)  # fmt: skip
def test_different_labels_stay_apart(labels):
    data = data_of(numbers(y=labels, same=labels), task="classification", types={"same": "category"})
    assert sorted(data.description.target.classes) == sorted(labels)
    assert sum(map(len, data.splits.values())) == 120 and data.description.inputs.levels == [len(labels)]


def test_spellings_that_are_merged_are_named():
    data = data_of(numbers(y=["Yes", "y", "NO", "false", "true."]))
    assert len(data.description.target.classes) == 2 and "y: spellings such as" in report(data)


def test_a_code_for_a_gap_is_named_when_it_costs_rows_and_can_be_made_a_class():
    frame = numbers(y=["cat", "dog", "null"])
    frame["a"] = frame.a.astype(str).mask(frame.index == 4, "null")
    assert "dropped 40 rows with no target. If null is a class, set 'data.not_missing=[null]'" in report(data_of(frame))
    kept = data_of(frame, not_missing=["null"])
    assert kept.description.target.classes == ["cat", "dog", "null"] and "gaps: a 1" in report(kept)
    assert data_of(numbers(y=["LOW", "HIGH"] * 9 + ["NA"])).description.target.classes == ["HIGH", "LOW"]
    assert data_of(numbers(y=["NA", "EU", "AS"]), missing=["NA"]).description.target.classes == ["AS", "EU"]


def test_a_region_named_na_is_the_same_from_a_file_and_from_pandas():
    data = data_of(numbers(region=["NA", "EMEA", "APAC"]))
    np.testing.assert_array_equal(raw(data, pd.read_csv("t.csv")), all_rows(data))


@pytest.mark.parametrize(("trained", "given"), [(["02134", "01002"], [2134, 1002.0]), ([7, 9], ["007", "9.0"])])
def test_a_number_typed_anew_finds_its_label(trained, given):
    data = data_of(numbers(site=trained), types={"site": "category"})
    np.testing.assert_array_equal(raw(data, numbers(site=given)), all_rows(data))


def test_a_number_that_two_labels_share_finds_neither():
    data = data_of(numbers(site=["010", "0010", "x"]))
    assert raw(data, numbers(1, site=[10]))[0, 2] == -1


def test_a_column_never_stands_in_for_its_twin():
    frame = numbers(B=np.linspace(0, 1, 120))
    data = data_of(frame)
    np.testing.assert_array_equal(raw(data, frame.rename(columns={"a": "A "})), all_rows(data))
    for lacking in (
        frame.drop(columns="B"),
        frame.drop(columns="b"),
        frame.drop(columns="b").rename(columns={"B": "b_"}),
    ):
        with pytest.raises(Mistake, match=r"no column '[bB]'"):
            raw(data, lacking)
    with pytest.raises(Mistake, match="no column 'b'"):
        raw(data_of(frame, ignore="B"), frame.drop(columns="b"))


def test_a_saved_index_is_no_feature_and_a_named_one_is():
    frame = numbers(400).sample(150, random_state=0)
    frame.to_parquet("t.parquet")
    frame.to_csv("once.csv")
    pd.read_csv("once.csv").to_csv("twice.csv")
    for path in ("t.parquet", "once.csv", "twice.csv"):
        data = load_table(path, "y")
        assert list(types(data)) == ["a", "b"] and len(raw(data, frame)) == 150
    frame.set_index("a").to_parquet("t.parquet")
    data = load_table("t.parquet", "y")
    np.testing.assert_array_equal(raw(data, frame.set_index("a")), all_rows(data))


def test_an_id_that_repeats_is_a_category_unless_it_has_very_many_values():
    random = np.random.default_rng(0)
    stores, people = random.integers(1000, 1060, 2400), random.integers(0, 800, 2400)
    data = data_of(numbers(2400, StoreID=stores, shop_id=[f"S{n}" for n in stores], CustomerID=people))
    assert types(data) == {"a": "number", "b": "number", "StoreID": "category", "shop_id": "category"}
    assert "CustomerID (id)" in report(data) and "data.split=group data.split_by=CustomerID" in report(data)
    assert types(data_of(numbers(300, StoreID=stores)))["StoreID"] == "category"
    copied = data_of(pd.concat([numbers(100, UserID=people * 7 + np.arange(2400))] * 4))
    assert "UserID (id)" in report(copied) and "data.split=group" not in report(copied)


def test_equal_durations_are_equal_in_any_unit_and_format():
    waits = pd.to_timedelta(np.arange(120) * 1777 % 200_003, "s")
    for unit in ("s", "us", "ns"):
        numbers(wait=waits.as_unit(unit)).to_parquet(f"{unit}.parquet")
    book = openpyxl.Workbook()
    for row in [["a", "b", "y", "wait"], *numbers(wait=waits).itertuples(index=False)]:
        book.active.append(list(row))
    book.save("t.xlsx")
    data = load_table("us.parquet", "y")
    assert all_rows(data)[:, 2].tolist() == waits.total_seconds().tolist()
    for path in ("s.parquet", "ns.parquet", "t.xlsx"):
        np.testing.assert_array_equal(raw(data, path), all_rows(data))


@pytest.mark.parametrize(("first", "last"), [(1950, 1999), (1931, 2005), (2015, 2024), (2024, 2036)])
def test_two_digit_years_keep_a_columns_dates_together(first, last):
    days = pd.date_range(f"{first}-01-15", f"{last}-12-15", 120).normalize()[::-1]
    data = data_of(numbers(when=days.strftime("%d-%b-%y")))
    assert f"two-digit years are read as {first} to {last}" in report(data)
    np.testing.assert_array_equal(raw(data, numbers(when=days)), all_rows(data))
    np.testing.assert_array_equal(raw(data, numbers(when=days.strftime("%d-%b-%y"))[:1]), all_rows(data)[:1])


def test_equal_moments_are_equal_in_any_zone_and_keep_the_training_files_clock():
    moments = pd.date_range("2021-03-01 23:00", periods=120, freq="7h", tz="Asia/Kolkata")
    data = data_of(numbers(at=moments.astype(str), clock=moments.strftime("%H:%M%z")))
    assert all_rows(data)[0, 5:].tolist() == [23, 23]
    for zone in ("UTC", "America/New_York"):
        there = moments.tz_convert(zone)
        np.testing.assert_array_equal(
            raw(data, numbers(clock=there.strftime("%H:%M%z")).assign(at=there)), all_rows(data)
        )


@pytest.mark.parametrize("versions", [["1.2.3", "1.4.1", "2.10.7"], ["1.2.10", "3.11.12"], ["1-2-3", "2-1-4"]])
def test_versions_are_not_dates(versions):
    assert types(data_of(numbers(version=versions)))["version"] == "category"


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("place", [0, 2, 3])
@pytest.mark.parametrize("closed_on", [22, 71, None])
def test_a_stray_quote_is_named_with_its_line(separator, place, closed_on):
    frame = numbers(100)
    frame.insert(place, "note", "ok")
    lines = frame.to_csv(index=False, sep=separator).splitlines()
    lines[21] = lines[21].replace("ok", '"see below')
    if closed_on:
        lines[closed_on] = lines[closed_on].replace("ok", 'pipe 3"')
    write("t.txt", "\n".join(lines) + "\n")
    with pytest.raises(Mistake, match="line 22: a quote is opened"):
        load_table("t.txt", "y")


def test_cells_of_several_lines_are_read_and_later_lines_keep_their_numbers():
    frame = numbers(note=["Hello, you\nand, me\nthere", "ok", "a\r\nb"]).astype({"b": str})
    assert len(all_rows(data_of(frame))) == len(all_rows(data_of(frame[["note", "y"]]))) == 120
    frame.loc[30, "b"] = "oops"
    Path("t.csv").write_text('"Sales,\n2024"\n' + frame.to_csv(index=False), newline="")
    with pytest.raises(Mistake, match="line 64: 'oops'"):
        load_table("t.csv", "y")


def test_a_very_long_cell_is_a_cell_up_to_the_limit():
    limit = csv.field_size_limit()
    assert types(data_of(numbers().assign(note=["word " * 30_000, *["ok"] * 119])))["a"] == "number"
    with pytest.raises(Mistake, match="over 4 MiB"):
        data_of(numbers().assign(note=["word " * 2_000_000, *["ok"] * 119]))
    assert csv.field_size_limit() == limit


def test_a_row_is_a_total_only_if_it_cannot_be_data():
    graded = numbers(grade=["Good", "Average", "Poor"])[["grade", "a", "b", "y"]]
    data = data_of(graded)
    write("new.csv", "grade,a,b\nGood,1,1\nPoor,3,3\n\nAverage,,\nAverage,2,2\n")
    assert raw(data, "new.csv")[:, 2].tolist() == [1, 2, 0, 0]
    firms = numbers(firm=[f"F{n}" for n in range(119)] + ["Total"])[["firm", "a", "b", "y"]]
    assert len(all_rows(data_of(firms))) == 120
    amounts = firms[:119].assign(y=lambda frame: frame.a * 2)
    sums = [["Sum", *amounts.iloc[:, 1:].sum()], ["Average:", *amounts.iloc[:, 1:].mean().round(2)]]
    data = data_of(pd.concat([amounts, pd.DataFrame(sums, columns=amounts.columns)]))
    assert len(all_rows(data)) == 119 and "totals: lines 121, 122" in report(data)


def test_rows_with_little_in_them_still_get_their_answers():
    data = data_of(customers().rename(columns={"churn": "y"}))
    lines = customers(3).to_csv(index=False).splitlines()
    write("new.csv", "\n".join([*lines[:3], "", "C77,,,,,,,", lines[3]]))
    assert len(raw(data, "new.csv")) == 4
    pd.DataFrame({"a": [1, None, 3]}).to_csv("new.csv", index=False)
    np.testing.assert_array_equal(raw(data_of(numbers()[["a", "y"]]), "new.csv"), [[1], [np.nan], [3]])


@pytest.mark.parametrize("first_row", [["1.2", "NA", "hi"], ["?", "?", "hi"], ["7", "", ""]])
def test_a_first_row_with_gaps_is_not_a_header(first_row):
    write("t.csv", ",".join(first_row) + "\n" + numbers(119).to_csv(index=False, header=False))
    data = load_table("t.csv", "column3")
    assert len(all_rows(data)) == len(raw(data, "t.csv")) == 120
    with pytest.raises(Mistake, match="seems to have no header"):
        load_table("t.csv", "hi")


def test_a_table_of_words_may_have_no_header():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.choice(["red", "green", "blue"], (90, 4)))
    frame.to_csv("t.csv", index=False, header=False)
    assert len(all_rows(load_table("t.csv", "column4"))) == 90
    frame.iloc[0] = ["pink", "teal", "grey", "red"]
    frame.to_csv("t.csv", index=False, header=False)
    with pytest.raises(Mistake, match=r"set data\.header=0"):
        load_table("t.csv", "column4")
    data = load_table("t.csv", "column4", header=0)
    frame[:1].iloc[:, :3].to_csv("new.csv", index=False, header=False)
    assert (len(all_rows(data)), len(raw(data, "t.csv")), len(raw(data, "new.csv"))) == (90, 90, 1)


def test_a_header_of_two_rows():
    clean = numbers(c=np.linspace(0, 1, 120), d=np.linspace(3, 1, 120) ** 2)[[*"abcdy"]]
    expected, body = all_rows(data_of(clean)), clean.to_csv(index=False, header=False)
    write("t.csv", "Sepal,,Petal,,y\nlen,wid,len,wid,\n" + body)
    data = load_table("t.csv", "y")
    assert list(types(data)) == ["Sepal len", "Sepal wid", "Petal len", "Petal wid"]
    write("new.csv", "Sepal,,Petal,\nlen,wid,len,wid\n" + clean[[*"abcd"]].to_csv(index=False, header=False))
    write("flat.csv", "Sepal len,Sepal wid,Petal len,Petal wid,y\n" + body)
    for found in (all_rows(data), raw(data, "new.csv"), raw(data, "flat.csv")):
        np.testing.assert_array_equal(found, expected)
    write("t.csv", "Lab results\n\na,b,c,d,y\nmm,mm,kg,s,\n" + body)
    with pytest.raises(Mistake, match=r"row 4, as a header of two rows does\. If it is one, set data\.header=2"):
        load_table("t.csv", "y")
    data = load_table("t.csv", "y", header=2)
    for found in (all_rows(data), raw(data, "t.csv"), raw(data, clean)):
        np.testing.assert_array_equal(found, expected)


def test_merged_cells_fill_what_they_cover_and_other_sheets_stay_apart():
    frame, book = numbers(60, y=np.repeat(["north", "south", "east"], 20)), openpyxl.Workbook()
    errors, sheet = book.active, book.create_sheet("data")
    for row in [["Plots"], ["size", None, "y"], ["a", "b"], *frame.itertuples(index=False)]:
        sheet.append(list(row))
    for cells in ("A1:C1", "A2:B2", "C2:C3", "C4:C23", "C24:C43", "C44:C63"):
        sheet.merge_cells(cells)
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 4, 1, 9))
    book.create_chartsheet("chart", 0).add_chart(chart)
    errors["A5"] = "#DIV/0!"
    book.move_sheet(errors, 1)
    book.save("t.xlsx")
    data, clean = load_table("t.xlsx", "y"), data_of(frame)
    assert list(types(data)) == ["size a", "size b"]
    torch.testing.assert_close(vars(data.splits["train"]), vars(clean.splits["train"]), rtol=0, atol=0)


def test_packed_files_json_lines_and_columns_of_bytes(monkeypatch):
    frame = numbers(at=pd.date_range("2021-01-01", periods=120, freq="5h", tz="+03:00").strftime("%Y-%m-%dT%H:%M:%S%z"))
    clean, lines = data_of(frame), frame.to_json(orient="records", lines=True).encode()
    contents = {
        "t.CSV.GZ": gzip.compress(Path("t.csv").read_bytes()),
        "t.jsonl": lines,
        "t.jsonl.bz2": bz2.compress(lines),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    blobs = [b"\xff\xfe"] * 120
    kinds = {"large": pa.large_binary(), "fixed": pa.binary(2), "coded": pa.dictionary(pa.int8(), pa.binary())}
    parquet.write_table(
        pa.table({**frame, **{name: pa.array(blobs, kind) for name, kind in kinds.items()}}), "t.parquet"
    )
    for name in (*contents, "t.parquet"):
        assert load_table(name, "y").fingerprint == clean.fingerprint
    frame.to_json("t.json", orient="records")
    with pytest.raises(Mistake, match="one object on each line"):
        load_table("t.json", "y")
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 3000)
    with pytest.raises(Mistake, match="larger than a table may be"):
        load_table("t.CSV.GZ", "y")


def test_a_guessed_encoding_is_named_with_a_word():
    Path("t.csv").write_bytes(numbers(y=["żółć", "czerwony"]).to_csv(index=False).encode("cp1250"))
    guessed = load_table("t.csv", "y")
    encoding, word = re.search(r"read as (\w+), which gives '(.+?)'", report(guessed)).groups()
    assert word in guessed.description.target.classes and word.encode(encoding).decode("cp1250") == "żółć"
    named = load_table("t.csv", "y", encoding="cp1250")
    assert "żółć" in named.description.target.classes and "read as" not in report(named)


WORDS = st.sampled_from(
    ["Total", "Average", "# 1", 'say "hi"', "a,b", "c;d\te", "two\nlines", "10,000", "é", "x y", ""]
)


@given(
    st.lists(st.tuples(WORDS, st.integers(-999, 999), WORDS), min_size=1, max_size=30),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_any_rows_that_are_written_are_read_back_under_their_own_lines(rows, separator, quote_all):
    text, starts = io.StringIO(), []
    writer = csv.writer(text, delimiter=separator, quoting=int(quote_all))
    for row in [("first", "amount", "last"), *rows]:
        starts.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    Path("t.csv").write_bytes(text.getvalue().encode())
    expected = Expected(["first", "amount", "last"], labels={"total", "average"})
    sheet = files.read_file(Path("t.csv"), Reading(encoding="utf_8"), expected)
    found = zip(*([cell or "" for cell in column.to_pylist()] for column in sheet.columns.values()))
    assert list(found) == [(first, str(amount), last) for first, amount, last in rows]
    assert sheet.lines.tolist() == starts[1:]


@given(
    st.lists(st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)), min_size=1, max_size=9),
    st.lists(st.sampled_from(["T", "N", "Y", "F", "10", "10,000", "010", "Na", None]), min_size=1, max_size=9),
    st.sampled_from(["csv", "csv.gz", "jsonl", "parquet"]),
)
def test_any_format_gives_what_the_frame_itself_does(moments, labels, suffix):
    data = data_of(
        numbers(at=pd.date_range("2020", periods=120, freq="31h"), label=["T", "N", "Y", "F", "10", "10,000", "Na"])
    )
    frame = numbers(9, at=pd.to_datetime(moments).floor("s"), label=np.array(labels, object))
    writers = {
        "jsonl": lambda p: frame.to_json(p, orient="records", lines=True, date_format="iso"),
        "parquet": frame.to_parquet,
    }
    writers.get(suffix, frame.to_csv)(f"new.{suffix}")
    np.testing.assert_array_equal(raw(data, f"new.{suffix}"), raw(data, frame))


def sales():
    random = np.random.default_rng(0)
    amounts = {"units": random.integers(1, 90, 60), "y": random.uniform(10, 500, 60).round(2)}
    return pd.DataFrame({"region": np.repeat(["north", "south", "east"], 20), **amounts})


def total(frame, label):
    return pd.DataFrame({"region": [label], "units": frame.units.sum(), "y": frame.y.sum().round(2)})


@pytest.mark.parametrize(
    "parts",
    [
        lambda f: [f, total(f, "")],
        lambda f: [f, total(f, "Yhteensä")],
        lambda f: [total(f, "Total"), f],
        lambda f: [
            *(p for name, g in f.groupby("region", sort=False) for p in (g, total(g, f"{name} Total"))),
            total(f, "Grand Total"),
        ],
        lambda f: [p for _, g in f.groupby("region", sort=False) for p in (g, total(g, "Subtotal"))],
    ],
)
def test_a_row_that_adds_up_others_is_a_total_wherever_it_is_and_whatever_its_name(parts):
    data = data_of(pd.concat(parts(sales())))
    assert "totals: line" in report(data)
    np.testing.assert_array_equal(all_rows(data), all_rows(data_of(sales())))


@pytest.mark.parametrize("place", [0, 1, 3])
def test_ditto_marks_are_named_and_lose_no_row(place):
    frame = numbers()
    frame.insert(place, "site", ["here"] * 30 + ["DITTO"] * 2 + ["there"] * 88)
    write("t.csv", frame.to_csv(index=False).replace("DITTO", '"'))
    with pytest.raises(Mistake, match="line 32: a quote is opened"):
        load_table("t.csv", "y")


@pytest.mark.parametrize("form", ["%y-%m-%d", "%y/%m/%d", "%Y%m%d"])
def test_dates_that_start_with_a_short_year_or_have_no_separators(form):
    days = pd.date_range("2021-01-01", periods=120, freq="5D")
    expected, data = all_rows(data_of(numbers(day=days))), data_of(numbers(day=days.strftime(form)))
    for found in (all_rows(data), raw(data, pd.read_csv("t.csv"))):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(raw(data, numbers(day=days.strftime(form))[:1]), expected[:1])


@pytest.mark.parametrize("frequency", ["MS", "ME"])
def test_a_monthly_series_with_short_years_keeps_its_days_first(frequency):
    days = pd.date_range("2001-01-01", periods=280, freq=frequency)
    short = data_of(numbers(280, day=days.strftime("%d/%m/%y")), dayfirst=True)
    np.testing.assert_array_equal(all_rows(short), all_rows(data_of(numbers(280, day=days))))


def test_one_odd_date_does_not_turn_the_others_round():
    days = pd.date_range("2020-01-01", periods=120, freq="3D")
    data = data_of(numbers(day=days.strftime("%d/%m/%Y")))
    np.testing.assert_array_equal(raw(data, numbers(day=days.strftime("%m/%d/%Y"))), all_rows(data))
    with pytest.raises(Mistake, match="row 12: '05/13/2020' in column 'day' has its day and month the other way"):
        raw(data, numbers(12, day=[f"{n:02d}/12/2020" for n in range(1, 12)] + ["05/13/2020"]))


def test_percentages_are_not_mistaken_for_fractions():
    shares = np.arange(120) * 7 % 100
    texts, fractions = numbers(share=[f"{n}%" for n in shares]), numbers(share=shares / 100)
    assert raw(data_of(texts), numbers(share=shares))[:, 2].tolist() == shares.tolist()
    for trained, new, words in ((texts, fractions, "holds fractions"), (fractions, texts, "holds percentages")):
        with pytest.raises(Mistake, match=words):
            raw(data_of(trained), new)


def test_durations_as_pandas_writes_them_and_a_trailing_minus_are_numbers():
    waits = pd.to_timedelta(np.arange(-5, 115) * 9777.5, "s")
    data = data_of(numbers(wait=waits, owed=["513.57-", "7.25"]))
    assert all_rows(data)[:, 2].tolist() == waits.total_seconds().tolist()
    assert all_rows(data)[:2, 3].tolist() == pytest.approx([-513.57, 7.25])
