"""Runs the pipeline of `Scene`, and gets `kill -9` at the Nth call of `Stream.write` or `Lake.commit_runs`."""

import itertools
import json
import os
import signal
import sys

import dlt

import lakerun.dlt


def source(last: int):
    @dlt.resource
    def events(n=dlt.sources.incremental("n")):  # noqa: B008
        yield [{"n": it} for it in range(last + 1)]

    @dlt.resource(write_disposition="merge", primary_key="id")
    def items():
        yield [{"id": id, "tags": [f"{id} at {last}"]} for id in (0, last)]

    return [events, items]


def die_after(owner: type, method: str, number: int) -> None:
    real = getattr(owner, method)
    calls = itertools.count(1)

    def call(*args, **options):
        result = real(*args, **options)
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, method, call)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    die_after(lakerun.Stream if job["method"] == "write" else lakerun.Lake, job["method"], job["call"])
    destination = lakerun.dlt.destination(job["url"], **job["options"])
    pipeline = dlt.pipeline("shop", pipelines_dir="working", destination=destination, dataset_name=job["dataset"])
    pipeline.run(source(job["last"]))
