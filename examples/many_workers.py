"""Eight streams from other processes become one snapshot. It calls the server in LAKERUN_SERVER, or a local one."""

import multiprocessing

import pyarrow as pa

import lakerun


def work(stream: lakerun.Stream) -> lakerun.Receipt:
    return stream.write(pa.table({"part": [stream.name] * 1000, "n": range(1000)}))


if __name__ == "__main__":
    lake = lakerun.connect()
    # gRPC does not survive a fork.
    with multiprocessing.get_context("spawn").Pool(2) as pool, lake.run("db.numbers", mode="overwrite") as run:
        run.add(pool.map(work, [run.stream(f"part-{number}") for number in range(8)]))
    print(run.result)
