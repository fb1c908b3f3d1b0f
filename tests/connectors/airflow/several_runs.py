"""Runs a DAG that publishes two tables together, in one process, once as it should go and once with a failing check."""

import json
import os
import subprocess
from pathlib import Path

import lakerun

os.environ |= {
    "AIRFLOW_HOME": str(Path.cwd()),
    "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    "AIRFLOW_CONN_LAKERUN_DEFAULT": os.environ["LAKERUN_SERVER"],
}
Path("dags").mkdir()
Path("dags/star.py").write_text("""
from airflow.sdk import dag, task

from lakerun.airflow import AbortRunOperator, BeginRunOperator, CommitRunOperator, LakerunHook


@dag(schedule=None)
def star():
    @task
    def load(shops, sales, dag_run=None):
        LakerunHook().stream(shops, "all").write({"id": [1]})
        for stream in ("north", "south"):
            LakerunHook().stream(sales, stream).write({"shop": [dag_run.conf["shop"]]})

    runs = [BeginRunOperator(task_id=it, table=f"main.db.{it}", mode="append").output for it in ("shops", "sales")]
    check = "SELECT count(*) = 0 FROM run_2 WHERE shop NOT IN (SELECT id FROM run)"
    commit = CommitRunOperator(task_id="commit", run=runs, expected_streams=[1, ["north", "south"]], checks=[check])
    load(*runs) >> commit >> AbortRunOperator(task_id="abort", run=runs)


star()
""")

subprocess.run(["airflow", "db", "migrate"], check=True)
subprocess.run(["airflow", "dags", "reserialize"], check=True)
report = {}
for name, shop in [("known shop", 1), ("unknown shop", 2)]:
    done = subprocess.run(["airflow", "dags", "test", "star", "--conf", json.dumps({"shop": shop})], check=False)
    report[name] = {"succeeded": done.returncode == 0, "runs": [run.state for run in lakerun.connect().runs()]}
Path("report.json").write_text(json.dumps(report))
