"""A client for lakerun, which writes Apache Iceberg and Delta Lake tables: many writers, one snapshot, exactly once.

    lake = lakerun.connect("grpc://localhost:50051")
    lake.write("db.orders", frame, mode="append")

The connectors are `lakerun.spark`, `lakerun.ray` and `lakerun.airflow`.
"""

from lakerun import errors, variants
from lakerun.client import Lake, connect
from lakerun.errors import LakerunError, LakerunWarning
from lakerun.local import LocalLake, start
from lakerun.maintenance import Alteration, Health, PolicyStatus, Report
from lakerun.pipes import Producer
from lakerun.progress import Sent
from lakerun.reads import ReadPlan, Split
from lakerun.results import Commit, PipeStatus, TableInfo, Verification
from lakerun.runs import Receipt, Run, RunInfo, Stream
from lakerun.scan import Scan
from lakerun.transactions import JointCommit, Transaction

__all__ = [
    "Alteration",
    "Commit",
    "Health",
    "JointCommit",
    "Lake",
    "LakerunError",
    "LakerunWarning",
    "LocalLake",
    "PipeStatus",
    "PolicyStatus",
    "Producer",
    "ReadPlan",
    "Receipt",
    "Report",
    "Run",
    "RunInfo",
    "Scan",
    "Sent",
    "Split",
    "Stream",
    "TableInfo",
    "Transaction",
    "Verification",
    "connect",
    "errors",
    "start",
    "variants",
]
