"""A client for lakerun, which writes Apache Iceberg and Delta Lake tables: many writers, one snapshot, exactly once.

    lake = lakerun.connect("grpc://localhost:50051")
    lake.write("db.orders", frame, mode="append")

The connectors are `lakerun.spark`, `lakerun.ray` and `lakerun.airflow`.
"""

from lakerun import errors, variants
from lakerun.client import Lake, connect
from lakerun.errors import LakerunError, LakerunWarning
from lakerun.local import LocalLake, start
from lakerun.maintenance import Alteration, Health, Report
from lakerun.pipes import Producer
from lakerun.reads import ReadPlan, Split
from lakerun.runs import Receipt, Run, RunInfo, Stream
from lakerun.transactions import JointCommit, Transaction

__all__ = [
    "Alteration",
    "Health",
    "JointCommit",
    "Lake",
    "LakerunError",
    "LakerunWarning",
    "LocalLake",
    "Producer",
    "ReadPlan",
    "Receipt",
    "Report",
    "Run",
    "RunInfo",
    "Split",
    "Stream",
    "Transaction",
    "connect",
    "errors",
    "start",
    "variants",
]
