"""Peak memory under `--memory 512MiB`. Each measurement has a server of its own, since a peak never falls."""

import functools
import resource
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from benchmark import data
from benchmark.bench import Bench, timed
from benchmark.contenders import TIMEOUT_SECONDS, Lakerun, in_threads
from benchmark.report import Measure, Outcome
from benchmark.verify import Digest, digest, digest_files, verify, verify_partitions
from harness import FORMATS, wait_until

BUDGET = "512MiB"
PEAK_MIB = 768
# "In step with the data" is taken as at most a fifth more time for each row.
IN_STEP = 1.2


def peak_mib(pid: int) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return -(-int(status["VmHWM"].removesuffix("kB")) // 1024)


def _measure(
    bench: Bench, outcome: Outcome, fmt: str, write: Callable[[Lakerun, Path], None], expected: Digest, label: str = ""
) -> tuple[Measure, list[Path]]:
    """Times one run and holds it to the peak. Returns its measure and the names of its files, which are deleted."""
    with bench.server("--memory", BUDGET) as server, (lakerun := Lakerun(server, fmt, data.STREAMS)).table() as folder:
        measure = Measure(lakerun.name + label)
        with timed(measure, lakerun):
            write(lakerun, folder)
        outcome.at_most(measure, "Peak RSS in MiB", peak_mib(server.pid), PEAK_MIB)
        files = verify(measure, fmt, folder, expected)
    outcome.measures.append(measure)
    return measure, files


def _partitioned(bench: Bench, rows: pa.Table, column: str, checked: Sequence[str]) -> Outcome:
    expected = digest(rows.to_batches(), checked)
    partitions = pc.count_distinct(rows[column]).as_py()
    pairs = sum(pc.count_distinct(share[column]).as_py() for share in data.split(rows, data.STREAMS))

    def write(lakerun: Lakerun, folder: Path) -> None:
        lakerun.create(folder, rows, [column])

    outcome = Outcome()
    for fmt in FORMATS:
        measure, files = _measure(bench, outcome, fmt, write, expected)
        folders = verify_partitions(measure, files, partitions)
        outcome.at_most(measure, "Files, against one for each stream and partition", len(files), pairs)
        outcome.at_most(measure, "Most files in a partition", max(folders.values()), data.STREAMS)
    return outcome


def shipdate(bench: Bench) -> Outcome:
    """512 MiB: lineitem partitioned by l_shipdate, through four streams"""
    return _partitioned(bench, data.lineitem(bench.scale), "l_shipdate", data.LINEITEM_CHECKED)


def partitions(bench: Bench) -> Outcome:
    """512 MiB: 10,000 partitions of one row"""
    numbers = range(bench.count(10_000, 2 * data.STREAMS))
    return _partitioned(bench, pa.table({"part": numbers, "id": numbers}), "part", ["id"])


def _streamed(bench: Bench, outcome: Outcome, fmt: str, factor: float, partition_by: Sequence[str]) -> float:
    """Each stream decodes a Parquet file as it sends. Returns the seconds for each million rows."""
    files = data.lineitem_files(factor)
    schema, expected = data.lineitem_schema(files[0]), digest_files(files, data.LINEITEM_CHECKED)

    def write(lakerun: Lakerun, folder: Path) -> None:
        lakerun.send(folder, schema, [data.lineitem_batches(file) for file in files], partition_by)

    measure, _ = _measure(bench, outcome, fmt, write, expected, f", scale {factor:g}")
    measure.figures["s a million rows"] = pace = measure.median / expected.rows * 1e6
    return pace


def _tenfold(bench: Bench, fmt: str, partition_by: Sequence[str]) -> Outcome:
    outcome = Outcome()
    small, large = (_streamed(bench, outcome, fmt, bench.scale * factor, partition_by) for factor in (1, 10))
    outcome.at_most(outcome.measures[-1], f"Time for a row, over that at scale {bench.scale:g}", large / small, IN_STEP)
    return outcome


# Rows take the same path into both formats, so these two long cases take a format each.
def scale(bench: Bench) -> Outcome:
    """512 MiB: lineitem at scale 10 against scale 1, both streamed from Parquet"""
    return _tenfold(bench, "delta", [])


def scale_shipdate(bench: Bench) -> Outcome:
    """512 MiB: scale 10 against scale 1, streamed and partitioned by l_shipdate"""
    return _tenfold(bench, "iceberg", ["l_shipdate"])


def _all_open_at_once(lakerun: Lakerun, folder: Path, shares: Sequence[pa.Table]) -> None:
    """No stream is sealed until all have sent their rows and the server reports them all open."""

    def open_attempts() -> int:
        return sum(each["state"] == "open" for stream in driver.get(run_id)["streams"] for each in stream["attempts"])

    def await_all_open() -> None:
        wait_until(lambda: open_attempts() == len(shares), f"{len(shares)} open streams", TIMEOUT_SECONDS)

    def stream(number: int) -> None:
        try:
            with lakerun.connect() as client:
                upload = client.upload(run_id, f"part-{number}", shares[number].schema).write(shares[number])
                all_sent.wait()
                upload.seal()
        except threading.BrokenBarrierError:
            # The stream that broke the barrier raises the cause.
            return
        except Exception:
            all_sent.abort()
            raise

    all_sent = threading.Barrier(len(shares), await_all_open, TIMEOUT_SECONDS)
    with lakerun.connect() as driver:
        run_id = driver.begin(lakerun.reference(folder))
        in_threads(len(shares), stream)
        driver.commit(run_id, expected_streams=len(shares))


def streams(bench: Bench) -> Outcome:
    """512 MiB: lineitem shared by 1,000 streams, all open at once on their own connections"""
    # The usual soft limit of 1,024 descriptors is too low for the client, and for the server that inherits it.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    rows = data.lineitem(bench.scale)
    write = functools.partial(_all_open_at_once, shares=data.split(rows, bench.count(1000, 8)))
    expected = digest(rows.to_batches(), data.LINEITEM_CHECKED)
    outcome = Outcome()
    for fmt in FORMATS:
        _measure(bench, outcome, fmt, write, expected)
    return outcome
