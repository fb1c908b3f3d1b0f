"""The rows: TPC-H lineitem and two seeded tables, made once and kept in the cache."""

import itertools
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness import cache_dir

BATCH_ROWS = 65_536
# 65,536 rows of the 200-column table would make one message of 100 MB.
BATCH_BYTES = 16 << 20
STREAMS = 4

LINEITEM_CHECKED = ("l_orderkey", "l_extendedprice", "l_receiptdate", "l_shipmode")
WIDE_CHECKED = tuple(f"c{number:03}" for number in range(0, 200, 11))
MICROS_2026 = 1_767_225_600_000_000


def split(rows: pa.Table, count: int) -> list[pa.Table]:
    """Consecutive shares of equal length, with no copy."""
    edges = [rows.num_rows * number // count for number in range(count + 1)]
    return [rows.slice(start, end - start) for start, end in itertools.pairwise(edges)]


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    """A folder that `make` filled. It gets its name only once it is complete."""
    folder = cache_dir() / "benchmark-data" / name
    if not folder.exists():
        print(f"  making {folder}", file=sys.stderr, flush=True)
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch) / name
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def lineitem_files(scale: float) -> list[Path]:
    """A Parquet file for each of the streams."""

    def make(folder: Path) -> None:
        tool = Path(sys.executable).with_name("tpchgen-cli")
        options = [f"--scale-factor={scale:g}", "--tables=lineitem", f"--parts={STREAMS}", f"--output-dir={folder}"]
        subprocess.run([tool, "parquet", "--quiet", *options], check=True, stdout=sys.stderr)

    return sorted(_cached(f"lineitem-{scale:g}", make).rglob("*.parquet"))


def lineitem_schema(file: Path) -> pa.Schema:
    """The file's schema with plain strings for its string views, and without its field ids."""
    return pa.schema(
        pa.field(field.name, pa.string() if field.type == pa.string_view() else field.type, field.nullable)
        for field in pq.read_schema(file)
    )


def lineitem_batches(file: Path) -> Iterator[pa.RecordBatch]:
    """Decodes as it goes, so the file is never in memory."""
    schema = lineitem_schema(file)
    with pq.ParquetFile(file, pre_buffer=False) as reader:
        for batch in reader.iter_batches(BATCH_ROWS, use_threads=False):
            yield batch.cast(schema)


def lineitem(scale: float) -> pa.Table:
    return pa.Table.from_batches(batch for file in lineitem_files(scale) for batch in lineitem_batches(file))


def _seeded(name: str, rows: int, make_batch: Callable[[np.random.Generator, int, int], pa.RecordBatch]) -> pa.Table:
    """`make_batch` takes the generator, the number of the first row, and the number of rows."""

    def make(folder: Path) -> None:
        random = np.random.default_rng(0)
        sample = make_batch(random, 0, 1000)
        step = min(BATCH_ROWS, BATCH_BYTES * sample.num_rows // sample.nbytes)
        with pa.ipc.new_file(str(folder / "rows.arrow"), sample.schema) as writer:
            for start in range(0, rows, step):
                writer.write_batch(make_batch(random, start, min(step, rows - start)))

    # A change to this file must not be measured on stale rows.
    edition = zlib.crc32(Path(__file__).read_bytes())
    with pa.OSFile(str(_cached(f"{name}-{rows}-{edition:08x}", make) / "rows.arrow")) as file:
        return pa.ipc.open_file(file).read_all()


def _pick(random: np.random.Generator, values: Sequence[str], rows: int) -> pa.Array:
    """Early values are the common ones."""
    return pa.array(values).take((len(values) * random.random(rows) ** 3).astype(np.int64))


def _tokens(random: np.random.Generator, rows: int, length: int) -> pa.Array:
    text = random.bytes(rows * length // 2).hex().encode()
    offsets = np.arange(rows + 1, dtype=np.int32) * length
    return pa.StringArray.from_buffers(rows, pa.py_buffer(offsets), pa.py_buffer(text))


def _with_nulls(random: np.random.Generator, values: pa.Array, share: float) -> pa.Array:
    return pc.if_else(pa.array(random.random(len(values)) < share), pa.scalar(None, values.type), values)


def _times(random: np.random.Generator, start: int, rows: int) -> pa.Array:
    """Nearly in order, ten to the second."""
    micros = MICROS_2026 + np.arange(start, start + rows) * 100_000 + random.integers(0, 5_000_000, rows)
    return pa.array(micros, pa.timestamp("us", "UTC"))


def _offsets(random: np.random.Generator, rows: int, longest: int) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(random.integers(0, longest + 1, rows))]).astype(np.int32)


def _wide_batch(random: np.random.Generator, start: int, rows: int) -> pa.RecordBatch:
    labels = [f"label-{number}" for number in range(1000)]
    kinds: list[Callable[[], pa.Array]] = [
        lambda: pa.array(random.integers(0, 10**9, rows)),
        lambda: pa.array(random.poisson(20, rows).astype(np.int32)),
        lambda: pa.array(random.normal(size=rows)),
        lambda: _with_nulls(random, pa.array(random.lognormal(3, 1, rows).round(2)), 0.1),
        lambda: _pick(random, labels[:12], rows),
        lambda: _with_nulls(random, _pick(random, labels, rows), 0.3),
        lambda: _tokens(random, rows, 12),
        lambda: pa.array(random.random(rows) < 0.2),
        lambda: _times(random, start, rows),
        lambda: _with_nulls(random, pa.array(random.integers(0, 5000, rows)), 0.9),
    ]
    return pa.record_batch({f"c{number:03}": kinds[number % len(kinds)]() for number in range(200)})


def wide(scale: float) -> pa.Table:
    """200 columns of ten kinds: about 330 MB at scale 1."""
    return _seeded("wide", round(200_000 * scale), _wide_batch)


def _events_batch(random: np.random.Generator, start: int, rows: int) -> pa.RecordBatch:
    def named(prefix: str, distinct: int, count: int) -> pa.Array:
        return _pick(random, [f"{prefix}{number}" for number in range(distinct)], count)

    def struct(absent: float, **fields: pa.Array) -> pa.Array:
        children = list(fields.values())
        mask = pa.array(random.random(len(children[0])) < absent)
        return pa.StructArray.from_arrays(children, list(fields), mask=mask)

    tags, items, attributes = _offsets(random, rows, 4), _offsets(random, rows, 3), _offsets(random, rows, 4)
    # Keys go by place in the map, so none repeats within one.
    places = np.arange(attributes[-1]) - np.repeat(attributes[:-1], np.diff(attributes))
    keys = pa.array(["source", "campaign", "variant", "referrer"]).take(places)
    position = struct(0.3, lat=pa.array(random.uniform(-90, 90, rows)), lon=pa.array(random.uniform(-180, 180, rows)))
    item = struct(
        0,
        sku=named("sku-", 20_000, items[-1]),
        quantity=pa.array(random.integers(1, 6, items[-1], dtype=np.int32)),
        price=pa.array(random.lognormal(3, 1, items[-1]).round(2)),
    )
    return pa.record_batch(
        {
            "id": pa.array(np.arange(start, start + rows)),
            "at": _times(random, start, rows),
            "kind": named("kind-", 12, rows),
            "session": _tokens(random, rows, 16),
            "page": named("https://shop.example/products/", 5000, rows),
            "visitor": struct(0.1, id=pa.array(random.integers(0, 10**6, rows)), country=named("country-", 60, rows)),
            "device": struct(0, system=named("system-", 6, rows), position=position),
            "tags": pa.ListArray.from_arrays(tags, named("tag-", 300, tags[-1])),
            "items": pa.ListArray.from_arrays(items, item),
            "attributes": pa.MapArray.from_arrays(attributes, keys, named("value-", 2000, attributes[-1])),
        }
    )


def events(scale: float) -> pa.Table:
    """Structs two deep, a list of strings, a list of structs and a map: about 350 MB at scale 1."""
    return _seeded("events", round(1_400_000 * scale), _events_batch)
