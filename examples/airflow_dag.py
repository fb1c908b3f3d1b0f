"""Mapped tasks that land as one snapshot. It needs the Airflow connection `lakerun_default`."""

import datetime

import pyarrow as pa
from airflow.sdk import dag, task

from lakerun.airflow import AbortRunOperator, BeginRunOperator, CommitRunOperator, LakerunHook


def extract(region: str) -> pa.Table:
    return pa.table({"region": [region] * 3, "amount": [10, 20, 30]})


@dag(schedule=None, default_args={"retries": 2, "retry_delay": datetime.timedelta(seconds=1)})
def regional_sales() -> None:
    @task
    def regions() -> list[str]:
        return ["north", "south", "west"]

    @task
    def load(run: str, region: str) -> None:
        LakerunHook().stream(run, region).write(extract(region))

    begin, names = BeginRunOperator(task_id="begin", table="db.regional_sales", mode="append"), regions()
    commit = CommitRunOperator(task_id="commit", run=begin.output, expected_streams=names)
    abort = AbortRunOperator(task_id="abort", run=begin.output)
    load.partial(run=begin.output).expand(region=names) >> commit >> abort


sales = regional_sales()
