"""Many small commits to one table."""

import contextlib
import statistics
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.flight as fl

from benchmark.bench import Bench, progress, timed
from benchmark.contenders import Lakerun, Library, in_threads
from benchmark.opens import Opens
from benchmark.report import Measure, Outcome
from benchmark.verify import digest, verify
from harness import FORMATS

WRITERS = 32
# Each format is held to a multiple of its own library's rate.
SPEED_UP = {"iceberg": 10, "delta": 4}
METADATA_FOLDER = {"iceberg": "metadata", "delta": "_delta_log"}


def _rows(count: int) -> list[pa.Table]:
    """One-row tables."""
    return [pa.table({"id": [number], "note": [f"row {number}"]}) for number in range(count)]


def _verify(measure: Measure, fmt: str, folder: Path, rows: list[pa.Table]) -> None:
    verify(measure, fmt, folder, digest(pa.concat_tables(rows).to_batches(), ("id", "note")), commits=len(rows))


def _write_at_once(lakerun: Lakerun, folder: Path, rows: list[pa.Table]) -> list[pa.Table]:
    """Makes a run of each row, with no retry. Returns the rows whose runs succeeded."""

    def writer(number: int) -> list[pa.Table]:
        landed = []
        with lakerun.connect() as client:
            for row in rows[number::WRITERS]:
                try:
                    client.write(lakerun.reference(folder), row)
                    landed.append(row)
                except (pa.ArrowException, fl.FlightError, OSError) as error:
                    progress(f"  a run failed: {error}")
        return landed

    return [row for landed in in_threads(WRITERS, writer) for row in landed]


def contended(bench: Bench) -> Outcome:
    """32 writers make 320 one-row runs; each library's lone writer makes as many, once"""
    first, *rows = _rows(1 + bench.count(320, WRITERS))
    with bench.contenders(streams=1) as contenders:
        measures = {each: Measure(each.name, library=isinstance(each, Library)) for each in contenders}
        failures = dict.fromkeys(contenders, 0)
        for number, contender in bench.turns(contenders):
            # Five rounds of the libraries would take as long as all other cases together.
            if isinstance(contender, Library) and number > 0:
                continue
            with contender.table() as folder:
                contender.create(folder, first)
                with timed(measures[contender], contender):
                    if isinstance(contender, Library):
                        append, landed = contender.appender(folder), rows
                        for row in rows:
                            append(row)
                    else:
                        assert isinstance(contender, Lakerun)
                        landed = _write_at_once(contender, folder, rows)
                failures[contender] += len(rows) - len(landed)
                _verify(measures[contender], contender.fmt, folder, [first, *landed])

    outcome = Outcome(measures=list(measures.values()))
    libraries = {contender.fmt: measure for contender, measure in measures.items() if measure.library}
    for contender, measure in measures.items():
        measure.figures["commits/s"] = len(rows) / measure.median
        if not measure.library:
            outcome.at_most(measure, "Failed runs", failures[contender], 0)
            if library := libraries.get(contender.fmt):
                ratio = library.median / measure.median
                outcome.at_least(measure, f"Commit rate over {library.contender}'s", ratio, SPEED_UP[contender.fmt])
    return outcome


def history(bench: Bench) -> Outcome:
    """One writer's 100 commits around the 2,000th, against those around the 100th"""
    # A window takes in the commits that merge manifests or write a checkpoint, wherever they fall.
    window = bench.count(100, 10)
    centres = (window, bench.count(2000, 2 * window))
    rows = _rows(centres[1] - window // 2 + window)
    outcome = Outcome()
    for fmt in FORMATS:
        with bench.server() as server, (lakerun := Lakerun(server, fmt, 1)).table() as folder:
            measure = Measure(lakerun.name)
            lakerun.create(folder, rows[0])
            reads: list[int] = []
            seconds: list[float] = []
            with contextlib.closing(Opens(folder / METADATA_FOLDER[fmt])) as opens, timed(measure, lakerun):
                for row in rows[1:]:
                    start = time.perf_counter()
                    server.client.write(lakerun.reference(folder), row)
                    seconds.append(time.perf_counter() - start)
                    reads.append(opens.take())
            _verify(measure, fmt, folder, rows)

        # The samples start at the second commit.
        early, late = (slice(centre - window // 2 - 1, centre - window // 2 - 1 + window) for centre in centres)
        for centre, span in zip(centres, (early, late), strict=True):
            measure.figures[f"ms a run near commit {centre:,}"] = 1000 * statistics.mean(seconds[span])
            measure.figures[f"ms at most near commit {centre:,}"] = 1000 * max(seconds[span])
        outcome.measures.append(measure)
        what = f"metadata files read by a commit near {centres[1]:,}, against {centres[0]:,}"
        outcome.at_most(measure, f"Mean {what}", statistics.fmean(reads[late]), statistics.fmean(reads[early]))
        outcome.at_most(measure, f"Most {what}", max(reads[late]), max(reads[early]))
    return outcome
