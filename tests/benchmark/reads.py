"""Reading over Flight, against the libraries in the same process, and the change feed."""

import contextlib
import datetime

import pyarrow as pa
import pyarrow.compute as pc

from benchmark import data
from benchmark.bench import Bench, timed
from benchmark.contenders import Contender, DeltaRs, Lakerun, PyIceberg
from benchmark.merges import CHECKED, STYLES, by_statement, one_percent
from benchmark.opens import Opens
from benchmark.report import Measure, Outcome
from benchmark.verify import digest, record_files, verify_rows
from harness import FORMATS
from harness.readers import live_files

MARCH, APRIL = datetime.date(1995, 3, 1), datetime.date(1995, 4, 1)


def _check(measure: Measure, found: pa.Table, rows: pa.Table, files: set) -> None:
    found = found.select(data.LINEITEM_CHECKED).cast(rows.select(data.LINEITEM_CHECKED).schema)
    if digest(found.to_batches(), data.LINEITEM_CHECKED) != digest(rows.to_batches(), data.LINEITEM_CHECKED):
        raise AssertionError(f"{measure.contender} read other rows than were written")
    measure.files.append(len(files))
    measure.bytes.append(sum(file.stat().st_size for file in files))


def lineitem(bench: Bench) -> Outcome:
    """All of lineitem read into memory, through four splits"""
    rows = data.lineitem(bench.scale)
    with bench.server() as server, contextlib.ExitStack() as tables:
        ours = [Lakerun(server, fmt, data.STREAMS) for fmt in FORMATS]
        folders = {writer.fmt: tables.enter_context(writer.table()) for writer in ours}
        for writer in ours:
            writer.create(folders[writer.fmt], rows)
        readers: list[Contender] = [] if bench.only == "libraries" else [*ours]
        readers += [] if bench.only == "lakerun" else [PyIceberg(bench.folder), DeltaRs(bench.folder)]
        measures = {each: Measure(each.name, library=each not in ours) for each in readers}
        # Lazy imports and the first touch of memory are not part of a read.
        for reader in readers:
            reader.read(folders[reader.fmt])
        for _, reader in bench.turns(readers):
            with timed(measures[reader], reader):
                found = reader.read(folders[reader.fmt])
            _check(measures[reader], found, rows, live_files(reader.fmt, folders[reader.fmt]))
            del found
    outcome = Outcome(measures=list(measures.values()))
    if libraries := [measure.median for measure in outcome.measures if measure.library]:
        for measure in (measure for measure in outcome.measures if not measure.library):
            outcome.at_least(measure, "Speed over the faster library's", min(libraries) / measure.median, 1)
    return outcome


def month(bench: Bench) -> Outcome:
    """One month of lineitem, from a table that is partitioned by month"""
    rows, outcome = data.lineitem(bench.scale), Outcome()
    rows = rows.append_column("l_shipmonth", pc.floor_temporal(rows["l_shipdate"], unit="month"))
    wanted = rows.filter(pc.field("l_shipmonth") == MARCH)
    # On Delta the filter names no partition column, so only the files' statistics can answer it.
    partition_by = {"iceberg": ["month(l_shipdate)"], "delta": ["l_shipmonth"]}
    with bench.server() as server:
        for reader in (Lakerun(server, fmt, data.STREAMS) for fmt in FORMATS):
            measure = Measure(reader.name)
            with reader.table() as folder, contextlib.ExitStack() as watches:
                reader.create(folder, rows, partition_by[reader.fmt])
                files = live_files(reader.fmt, folder)
                folders = {file.parent for file in files}
                opens = {each: watches.enter_context(contextlib.closing(Opens(each))) for each in folders}
                for _ in range(bench.rounds):
                    with timed(measure, reader):
                        found = reader.read(folder, filter=f"l_shipdate >= '{MARCH}' AND l_shipdate < '{APRIL}'")
                    _check(measure, found, wanted, {file for file in files if "1995-03" in file.parent.name})
                opened = [each for each in folders if opens[each].take()]
            measure.figures["partitions"] = len(folders)
            outcome.measures.append(measure)
            outcome.at_most(measure, "Partitions in which a file was opened", len(opened), 1)
    return outcome


def feed(bench: Bench) -> Outcome:
    """The change feed of a `MERGE INTO` of 1% of lineitem, against a read of the whole table"""
    rows, outcome = data.lineitem(bench.scale), Outcome()
    old, new, expected = one_percent(rows)
    with bench.server() as server:
        for style, (fmt, properties, _) in STYLES.items():
            reader = Lakerun(server, fmt, data.STREAMS)
            whole, changes = (Measure(f"{reader.name}, {style}, {read}") for read in ("all rows", "changes"))
            with reader.table() as folder, reader.connect() as client:
                reader.create(folder, rows, table_properties=properties)
                before = client.call("DescribeTable", table=reader.reference(folder))["version"]
                by_statement(client, reader.reference(folder), new)
                files = live_files(fmt, folder)
                # The first touch of memory and of the metadata is not part of a read.
                reader.read(folder)
                for _ in range(bench.rounds):
                    with timed(whole, reader):
                        found = reader.read(folder)
                    _check(whole, found, expected, files)
                    del found
                    with timed(changes, reader):
                        found = reader.read(folder, changes={"after_version": before})
                    is_new = pc.is_in(found["_change_type"], pa.array(["insert", "update_postimage"]))
                    verify_rows(changes, found.filter(pc.invert(is_new)), old.select(CHECKED))
                    verify_rows(changes, found.filter(is_new), new.select(CHECKED))
                    record_files(changes, files)
                    del found
            outcome.measures += [whole, changes]
            changes.figures["times a full read"] = ratio = changes.median / whole.median
            outcome.at_most(changes, "Time over a full read's", ratio, 0.2)
    return outcome
