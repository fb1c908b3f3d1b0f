"""Progress, columns that are left out, and columns that are given in place of rows."""

import io
import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakerun
from harness.note_rows import rows
from lakerun import errors, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_counts_each_batch(lake, iceberg):
    calls = []

    lake.write(iceberg.name, pa.concat_tables([rows(1, 2), rows(3)]), progress=calls.append)
    lake.merge(iceberg.name, iter([rows(4), rows(5)]), "id", progress=calls.append)

    assert [(sent.rows, sent.total_rows) for sent in calls] == [(2, 3), (3, 3), (1, None), (2, None)]
    assert 0 < calls[0].bytes < calls[1].bytes
    iceberg.assert_ids(1, 2, 3, 4, 5)


def test_an_exception_in_progress_aborts_the_write(lake, iceberg):
    with pytest.raises(ZeroDivisionError):
        lake.write(iceberg.name, rows(1), progress=lambda sent: 1 / 0)

    assert not iceberg.exists()


def test_a_bar_that_is_asked_for_ends_full(lake, iceberg, capsys):
    lake.write(iceberg.name, rows(1, 2, 3), progress=True)

    assert f"{iceberg.name}: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "long_seconds", "choice", "is_shown"),
    [
        (Terminal, 0, None, True),
        (Terminal, 3600, None, False),
        (Terminal, 0, False, False),
        (io.StringIO, 0, None, False),
    ],
)
def test_by_default_only_a_long_write_in_a_terminal_shows_a_bar(
    lake, iceberg, monkeypatch, output, long_seconds, choice, is_shown
):
    monkeypatch.setattr(progress, "LONG_WRITE_SECONDS", long_seconds)
    monkeypatch.setattr(sys, "stderr", output())

    lake.write(iceberg.name, rows(1), progress=choice)

    assert (iceberg.name in sys.stderr.getvalue()) == is_shown


@pytest.fixture
def saved_by_pandas(tmp_path):
    rows(1, 2, 3, 4).to_pandas().iloc[[3, 0, 1]].to_parquet(tmp_path / "rows.parquet")
    return pq.ParquetFile(tmp_path / "rows.parquet")


def test_a_pandas_index_in_a_file_is_written_with_a_warning(lake, iceberg, saved_by_pandas):
    with pytest.warns(lakerun.LakerunWarning, match="exclude_columns='__index_level_0__'"):
        lake.write(iceberg.name, saved_by_pandas.read())

    assert sorted(iceberg.read()["__index_level_0__"].to_pylist()) == [0, 1, 3]


@pytest.mark.filterwarnings("error::lakerun.LakerunWarning")
@pytest.mark.parametrize("read", [pq.ParquetFile.read, lambda file: file.iter_batches(2)], ids=["table", "batches"])
def test_a_column_is_left_out(lake, iceberg, saved_by_pandas, read):
    lake.write(iceberg.name, read(saved_by_pandas), exclude_columns="__index_level_0__")

    assert iceberg.read().column_names == ["id", "note"]
    iceberg.assert_ids(1, 2, 4)


def test_a_misspelt_exclusion_writes_nothing(lake, iceberg):
    with pytest.raises(ValueError, match="'nots'"):
        lake.write(iceberg.name, rows(1), exclude_columns=["nots"])

    assert not iceberg.exists()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (pd.Series([1], name="price"), TypeError),
        (pl.Series("price", [1]), TypeError),
        (pl.DataFrame({"price": [1]}, {"price": pl.Int128}), errors.UnsupportedType),
        (pl.LazyFrame({"price": [1]}, {"price": pl.Int128}), errors.UnsupportedType),
        ({"price": pl.Series([1], dtype=pl.Int128)}, errors.UnsupportedType),
        ({"price": pl.Series([object()], dtype=pl.Object)}, errors.UnsupportedType),
        (pl.DataFrame({"price": [1]}, {"price": pl.Int128}).to_struct(), errors.UnsupportedType),
    ],
)
def test_a_column_that_cannot_be_written_is_named(lake, iceberg, data, kind):
    with pytest.raises(kind, match="'price'"):
        lake.write(iceberg.name, data)

    assert not iceberg.exists()
