"""Upserts, against delta-rs's merge, and a pipe under load."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from benchmark import data
from benchmark.bench import Bench, timed
from benchmark.contenders import DeltaRs, Lakerun
from benchmark.memory import peak_mib
from benchmark.report import Measure, Outcome
from benchmark.verify import WrongResult, digest
from harness import Client, readers

Upsert = Callable[[Client, dict[str, str], pa.Table], None]

KEYS = ["l_orderkey", "l_linenumber"]
SAME_KEY = " AND ".join(f"t.{key} = s.{key}" for key in KEYS)
CHECKED = [*data.LINEITEM_CHECKED, "l_suppkey"]
VECTORS = {"delta.enableDeletionVectors": "true"}
# Each with its format, its table's properties, and how many times as fast as delta-rs it should be.
STYLES = {
    "position deletes": ("iceberg", {}, 5),
    "v3 vectors": ("iceberg", {"format-version": "3"}, 5),
    "vectors": ("delta", VECTORS, 5),
    "copy-on-write": ("iceberg", {"write.merge.mode": "copy-on-write"}, 1),
    "copy": ("delta", {}, 1),
}
# The other styles write every file again, as delta-rs does.
MERGE_ON_READ = list(STYLES)[:3]
EVENTS, EVENTS_PER_BATCH, EVENTS_PER_SECOND = 3_000_000, 20_000, 100_000


def marked(rows: pa.Table, marks: np.ndarray) -> pa.Table:
    at = rows.schema.get_field_index("l_suppkey")
    return rows.set_column(at, rows.schema.field(at), pa.array(marks, rows.schema.field(at).type))


def check(measure: Measure, fmt: str, folder: Path, expected: pa.Table) -> None:
    found = readers.read_chdb(fmt, folder, ", ".join(CHECKED)).cast(expected.select(CHECKED).schema)
    if digest(found.to_batches(), CHECKED) != digest(expected.to_batches(), CHECKED):
        raise WrongResult(f"{measure.contender} left other rows than were due")
    files = readers.live_files(fmt, folder)
    measure.files.append(len(files))
    measure.bytes.append(sum(file.stat().st_size for file in files))


def one_percent(rows: pa.Table) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Every hundredth row before and after an update, and all rows after it."""
    chosen = np.arange(0, rows.num_rows, 100)
    marks = rows["l_suppkey"].to_numpy().copy()
    marks[chosen] = -1
    old = rows.take(chosen).combine_chunks()
    return old, marked(old, marks[chosen]), marked(rows, marks)


def _by_run(client: Client, table: dict[str, str], changes: pa.Table) -> None:
    client.write(table, changes, "merge", merge={"keys": KEYS})


def by_statement(client: Client, table: dict[str, str], changes: pa.Table) -> None:
    clauses = "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    client.sql(f"MERGE INTO {table['name']} t USING s ON {SAME_KEY} {clauses}", {"s": changes})


def _upserts(bench: Bench, ways: dict[str, Upsert]) -> list[Measure]:
    """A measure for each style and each way, and then delta-rs's. A way's key ends the names of its measures."""
    rows = data.lineitem(bench.scale)
    _, changes, expected = one_percent(rows)
    with bench.server() as server, contextlib.ExitStack() as stack:
        library = DeltaRs(bench.folder)
        cases: list[tuple[Lakerun | DeltaRs, dict[str, str], Upsert | None, Measure]] = []
        for name, (fmt, properties, _) in STYLES.items() if bench.only != "libraries" else ():
            ours = Lakerun(server, fmt, data.STREAMS)
            cases += [(ours, properties, way, Measure(f"{ours.name}, {name}{ending}")) for ending, way in ways.items()]
        cases += [(library, {}, None, Measure(library.name, library=True))] if bench.only != "lakerun" else []
        client = stack.enter_context(Lakerun(server, "delta", 1).connect())
        # Starting a worker is not part of a statement.
        client.sql("SELECT 1")
        for _, (contender, properties, way, measure) in bench.turns(cases):
            writer = Lakerun(server, contender.fmt, data.STREAMS)
            with writer.table() as folder:
                writer.create(folder, rows, table_properties=properties)
                with timed(measure, contender):
                    if way:
                        way(client, writer.reference(folder), changes)
                    else:
                        merge = DeltaTable(folder).merge(changes, SAME_KEY, "s", "t", writer_properties=DeltaRs.ZSTD)
                        merge.when_matched_update_all().when_not_matched_insert_all().execute()
                if len(measure.seconds) == 1:
                    check(measure, contender.fmt, folder, expected)
    return [measure for *_, measure in cases]


def upsert(bench: Bench) -> Outcome:
    """An upsert of 1% of lineitem's keys, spread over all files"""
    outcome = Outcome(measures=_upserts(bench, {"": _by_run}))
    if not bench.only:
        for measure, (_, _, factor) in zip(outcome.measures, STYLES.values(), strict=False):
            outcome.at_least(measure, "Speed over delta-rs's", outcome.measures[-1].median / measure.median, factor)
    return outcome


def merge_into(bench: Bench) -> Outcome:
    """That upsert as a `MERGE INTO` on equal keys, against a merge run"""
    outcome = Outcome(measures=_upserts(bench, {", merge run": _by_run, ", MERGE INTO": by_statement}))
    ours = [measure for measure in outcome.measures if not measure.library]
    for run, statement in zip(ours[::2], ours[1::2], strict=True):
        outcome.at_most(statement, "Time over the merge run's", statement.median / run.median, 1.5)
        if not bench.only:
            speed = outcome.measures[-1].median / statement.median
            outcome.at_least(statement, "Speed over delta-rs's", speed, 10)
    return outcome


def pipe(bench: Bench) -> Outcome:
    """3 million updates of random lineitem rows, through a merge pipe with the default policy and memory"""
    rows, outcome = data.lineitem(bench.scale).combine_chunks(), Outcome()
    count = bench.count(EVENTS, EVENTS_PER_BATCH)
    chosen, positions = np.random.default_rng(7).integers(0, rows.num_rows, count), np.arange(1, count + 1)
    marks = rows["l_suppkey"].to_numpy().copy()
    marks[chosen] = -positions
    events = marked(rows.take(chosen), -positions).append_column("_position", pa.array(positions))
    events = events.append_column("_table", pc.dictionary_encode(pa.repeat("src.lineitem", count)))
    for name in MERGE_ON_READ:
        fmt, properties, _ = STYLES[name]
        with bench.server() as server:
            writer, measure = Lakerun(server, fmt, data.STREAMS), Measure(f"lakerun {fmt.title()}, {name}")
            with writer.table() as folder, writer.connect() as client:
                writer.create(folder, data.lineitem(bench.scale), table_properties=properties)
                mapping = f"src.lineitem,{writer.reference(folder)['name']} KeyColumns({', '.join(KEYS)})"
                client.call("CreatePipe", name="bench", mapping=mapping, mode="merge")
                with timed(measure, writer):
                    producer = client.producer("bench", schema=events.schema)
                    producer.writer.write_table(events, EVENTS_PER_BATCH)
                    producer.close()
                memory = peak_mib(server.pid)
                check(measure, fmt, folder, marked(rows, marks))
        outcome.measures.append(measure)
        outcome.at_least(measure, "Events a second", round(count / measure.median), EVENTS_PER_SECOND)
        outcome.at_most(measure, "Peak memory in MiB", memory, 1024)
    return outcome
