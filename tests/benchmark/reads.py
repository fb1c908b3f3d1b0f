"""Reading over Flight, against the libraries in the same process."""

import contextlib
import datetime

import pyarrow as pa
import pyarrow.compute as pc

from benchmark import data
from benchmark.bench import Bench, timed
from benchmark.contenders import Contender, DeltaRs, Lakerun, PyIceberg
from benchmark.opens import Opens
from benchmark.report import Measure, Outcome
from benchmark.verify import digest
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
