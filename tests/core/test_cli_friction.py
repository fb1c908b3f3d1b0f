"""What the command line says and offers when a file, or a table's past, is not what its user expected."""

import datetime

import pandas as pd
import pyarrow as pa
import pytest

from harness import cli, refused


@pytest.fixture
def run(server, tmp_path):
    return lambda *words, check=True: cli(*words, "--server", server.url, cwd=tmp_path, check=check)


@pytest.fixture
def load(run, iceberg, tmp_path):
    def write(name, text, *flags, check=True):
        (tmp_path / name).write_text(text)
        return run("write", iceberg.name, name, "--mode", "append", *flags, check=check)

    return write


@pytest.mark.parametrize("stray", ["NA", "$19.90", "Total"])
def test_a_value_that_makes_a_number_column_text_is_named(load, iceberg, stray):
    note = load("a.csv", f"id,price\n1,2.5\n2,{stray}\n3,4\n").stderr

    assert f'column "price" is text, since line 3 has "{stray}"' in note
    assert '"id"' not in note
    assert iceberg.read().sort_by("id")["price"].to_pylist() == ["2.5", stray, "4"]


def test_null_and_trim(load, iceberg):
    note = load("a.csv", "id,price,name\n1,2.5, a \n2, NA,-\n", "--null", "NA", "--null", "-", "--trim").stderr

    assert "note" not in note
    assert iceberg.read().sort_by("id").to_pydict() == {"id": [1, 2], "price": [2.5, None], "name": ["a", None]}


def test_t_and_f_go_into_a_boolean_column(load, iceberg):
    iceberg.write(pa.table({"id": [0], "ok": [True]}))

    load("a.csv", "id,ok\n1,f\n2,t\n")

    assert iceberg.read().sort_by("id")["ok"].to_pylist() == [True, False, True]


def test_a_nul_is_found_on_its_line(load):
    assert "line 2 has a NUL" in load("a.csv", "id,v\n1,a\0\n2,b\n", check=False).stderr


@pytest.mark.parametrize(("name", "text"), [("a.csv", "id,x,v\n1,2,a\n"), ("a.jsonl", '{"id":1,"x":{"y":2},"v":"a"}')])
def test_a_column_of_a_text_file_is_left_out(load, iceberg, name, text):
    assert 'no file holds a column "z"' in load(name, text, "--exclude-column", "z", check=False).stderr

    load(name, text, "--exclude-column", "x")

    assert iceberg.read().to_pydict() == {"id": [1], "v": ["a"]}


def test_the_index_of_a_pandas_file_is_noted_and_can_be_left_out(run, iceberg, delta, tmp_path):
    pd.DataFrame({"id": [1, 2, 3]}, index=[7, 3, 9]).to_parquet(tmp_path / "a.parquet")
    flag = ("--exclude-column", "__index_level_0__")

    assert " ".join(flag) in run("write", delta.name, "a.parquet", "--format", "delta").stderr
    assert "note" not in run("write", iceberg.name, "a.parquet", *flag).stderr

    assert delta.read().column_names == ["id", "__index_level_0__"]
    assert iceberg.read().to_pydict() == {"id": [1, 2, 3]}


def test_floats_that_are_all_null_fit_any_plain_column(iceberg):
    first = {"id": [0], "name": ["a"], "day": [datetime.date(2026, 1, 2)], "ok": [True]}
    iceberg.write(pa.table(first))
    empty = pa.array([None], pa.float64())

    iceberg.write(pa.table({"id": [1], "name": empty, "day": empty, "ok": empty}), "append")
    with refused("SCHEMA_MISMATCH", "day"):
        iceberg.write(pa.table({"id": [2], "day": [1.5]}), "append")

    rows = iceberg.read().sort_by("id").to_pylist()
    assert rows[1:] == [{"id": 1, "name": None, "day": None, "ok": None}]


def test_a_failed_check_shows_the_column_that_it_names(load):
    header = ",".join(f"c{number}" for number in range(1, 11))

    message = load("a.csv", f"{header}\n1,2,3,4,5,6,7,8,9,-10\n", "--check", "c10 > 0", check=False).stderr

    assert "c1 = 1" in message and "c10 = -10" in message


def test_history_marks_what_a_restore_has_undone(run, iceberg):
    first, second = (iceberg.write(pa.table({"id": [id]}), "append")["version"] for id in (1, 2))
    run("table", "restore", iceberg.name, "--version", first)

    lines = run("table", "history", iceberg.name).stdout.splitlines()[1:]

    assert [(line.split()[0], "(undone)" in line) for line in lines] == [(second, True), (first, False)]


def test_describe_gives_the_size_the_format_version_and_the_references(run, iceberg, delta):
    version = iceberg.write(pa.table({"id": [1, 2, 3]}))["version"]
    delta.write(pa.table({"id": [1]}))
    for reference in ("TAG audited", "BRANCH trial"):
        run("sql", f"ALTER TABLE {iceberg.name} CREATE {reference}")

    def lines(table):
        return {" ".join(line.split()) for line in run("table", "describe", table.name).stdout.splitlines()}

    shown = lines(iceberg)
    assert {"rows 3", "format version 2", f"tags audited at {version}", f"branches trial at {version}"} <= shown
    assert any(line.startswith("size ") and line.endswith(" in 1 files") for line in shown)
    assert {"rows 1", "format version reader 1, writer 2"} <= lines(delta)

    run("table", "delete", iceberg.name, "--filter", "id = 2", "--delete-mode", "merge_on_read")
    assert "rows 2" in lines(iceberg)
