"""Options, and the loop over cases."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmark import (
    budget,
    chart,
    commits,
    maintenance,
    memory,
    merges,
    mirrors,
    reads,
    report,
    sizes,
    slow,
    throughput,
)
from benchmark.bench import Bench, progress
from benchmark.report import Outcome
from harness import cache_dir

AGAINST_LIBRARIES: dict[str, Callable[[Bench], Outcome]] = {
    "lineitem": throughput.lineitem,
    "month": throughput.month,
    "wide": throughput.wide,
    "events": throughput.events,
    "commits": commits.contended,
    "read": reads.lineitem,
    "upsert": merges.upsert,
    "merge-into": merges.merge_into,
    "compact": maintenance.compact,
    "compact-history": maintenance.compact_history,
    "slow-commits": slow.commits,
}
ALONE: dict[str, Callable[[Bench], Outcome]] = {
    "one-stream": throughput.one_stream,
    "read-month": reads.month,
    "feed": reads.feed,
    "pipe": merges.pipe,
    "history": commits.history,
    "metadata": commits.metadata,
    "soak": maintenance.soak,
    "shipdate": memory.shipdate,
    "scale": memory.scale,
    "scale-shipdate": memory.scale_shipdate,
    "streams": memory.streams,
    "partitions": memory.partitions,
    "slow-requests": slow.requests,
    "slow-merge": slow.merge,
    "slow-pipe": slow.pipe,
    "slow-expiry": slow.expiry,
    "many-files": sizes.many_files,
    "splits": sizes.splits,
    "wide-filter": sizes.wide_filter,
    "wide-compact": sizes.wide_compact,
    "memory-merges": budget.merges,
    "memory-mix": budget.mix,
    "memory-readers": budget.readers,
    "mirror-copy": mirrors.copy,
    "mirror-backlog": mirrors.backlog,
    "slow-copy": mirrors.slow_copy,
    "slow-backlog": mirrors.slow_backlog,
}
CASES = AGAINST_LIBRARIES | ALONE


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/benchmark/run",
        description="Prints medians, ratios and targets as Markdown. Needs Linux.\n"
        "Exits with 1 if a case fails, but not if it only misses a target.",
        epilog="cases:\n" + "\n".join(f"  {name:17}{report.title(case)}" for name, case in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--case", action="append", choices=CASES, metavar="NAME", help="run this case; repeatable (default: all)")
    add("--rounds", type=int, default=5, metavar="N", help="rounds (default: 5); long cases and counts run once")
    add("--scale", type=float, default=1, help="multiplies the rows, and below 1 also commits, files and the like")
    add("--only", choices=("lakerun", "libraries"), help="leave out the other side, and the targets that need it")
    add("--json", type=Path, metavar="FILE", help="write every sample")
    add("--chart", type=Path, metavar="FILE.svg", help=f"draw the cases {', '.join(chart.LABELS)}")
    options = parser.parse_args()

    available = AGAINST_LIBRARIES if options.only == "libraries" else CASES
    options.case = list(dict.fromkeys(options.case or available))
    if options.rounds < 1 or options.scale < 0.001:
        parser.error("--rounds must be at least 1, and --scale at least 0.001")
    if alone := [name for name in options.case if name not in available]:
        parser.error(f"no library takes part in {', '.join(alone)}")
    if options.chart and chart.LABELS.keys().isdisjoint(options.case):
        parser.error(f"--chart needs one of the cases {', '.join(chart.LABELS)}")
    for file in (options.json, options.chart):
        if file and not file.parent.is_dir():
            parser.error(f"{file.parent} is not a folder")
    return options


def run_case(name: str, options: argparse.Namespace) -> Outcome:
    """A failure is recorded, so that it does not cost the other cases' results."""
    progress(f"{name}: {report.title(CASES[name])}")
    start = time.perf_counter()
    # Not the system's temporary folder, which may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=cache_dir()) as folder:
        try:
            outcome = CASES[name](Bench(Path(folder), options.rounds, options.scale, options.only))
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(error=f"{type(error).__name__}: {error}")
    outcome.title = report.title(CASES[name])
    progress(f"{name}: took {time.perf_counter() - start:.0f} s")
    return outcome


def main() -> int:
    options = parse()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    outcomes = {name: run_case(name, options) for name in options.case}
    setting = report.setting(options.scale, options.rounds)
    print(report.markdown(setting, outcomes), flush=True)
    if options.json:
        options.json.write_text(report.as_json(setting, outcomes))
    if options.chart:
        chart.draw(outcomes, options.chart)
    return int(any(outcome.error for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
