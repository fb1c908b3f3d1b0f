"""Ray Data jobs on two workers. The tests look at the tables that they leave."""

import json
import os
import tempfile
from pathlib import Path

import pyarrow as pa
import ray

import lakerun
from lakerun.ray import LakerunDatasink, LakerunDatasource

assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "Ray would ask cloud metadata addresses"
lake, report, marker = lakerun.connect(), {}, os.path.abspath("failed-once")


class Dying(LakerunDatasink):
    """One worker dies after the server has sealed its rows."""

    def write(self, blocks, ctx):
        receipts = super().write(blocks, ctx)
        if ctx.task_idx == 1 and not os.path.exists(marker):
            Path(marker).touch()
            os._exit(1)
        return receipts


class Failing(LakerunDatasink):
    def write(self, blocks, ctx):
        receipts = super().write(blocks, ctx)
        if ctx.task_idx == 3:
            raise RuntimeError("a planned failure")
        return receipts


def rows():
    parts = [range(start, start + 500) for start in range(0, 2000, 500)]
    return ray.data.from_arrow([pa.table({"id": ids, "note": [f"row {id}" for id in ids]}) for ids in parts])


# A socket's path must be short.
with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as sockets:
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sockets)
    rows().write_datasink(sink := Dying(lake, "db.retried", mode="append", format="delta"))
    report["failed once"], report["rows"] = os.path.exists(marker), sink.result.rows
    try:
        rows().write_datasink(Failing(lake, "db.failed", mode="append"))
    except Exception as error:
        report["failed job"] = str(error)
    source = LakerunDatasource(lake, "db.retried", filter="id % 500 = 7", columns=["id"])
    report["read"] = sorted(row["id"] for row in ray.data.read_datasource(source, override_num_blocks=3).take_all())
    exec(Path("example.py").read_text())
    ray.shutdown()
Path("report.json").write_text(json.dumps(report))
