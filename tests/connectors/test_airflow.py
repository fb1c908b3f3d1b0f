"""The example DAG, in real Airflow."""

from connectors.engines import run_job
from harness import REPO, readers
from harness.tables import ServedTable


def test_the_example_lands_once_through_retries_clearing_and_failure(start_server, tmp_path, release):
    server = start_server()

    report = run_job("airflow", release, server, tmp_path, REPO / "examples/airflow_dag.py")

    assert report["retried"] == {"state": "success", "tries": 2, "runs": ["committed"]}
    assert report["cleared"] == {"state": "success", "tries": 3, "runs": ["committed"]}
    assert report["failed"] == {"state": "failed", "tries": 3, "runs": ["aborted", "committed"]}
    assert "belong to the commit" in report["checks at the start"]
    assert report["addresses"] == ["grpc+tls://127.0.0.1:1", "grpc://127.0.0.1:1"]
    assert report["warnings"] == ["`ca_cert` in the connection mistyped has no effect"]
    assert "is true or false" in report["unclear tls"]
    table = ServedTable(server, "iceberg", "db.regional_sales")
    table.assert_rows([{"region": name, "amount": n} for name in ("north", "south", "west") for n in (10, 20, 30)])
    assert len(table.commits()) == 1
    table.await_no_orphans()


def test_several_runs_land_together_or_are_all_aborted(start_server, tmp_path, release):
    server = start_server(config=f"catalogs.main = {{ type = 'ledger', warehouse = '{tmp_path.resolve()}/main' }}")

    report = run_job("airflow", release, server, tmp_path, script="several_runs.py")

    assert report["known shop"] == {"succeeded": True, "runs": ["committed"] * 2}
    assert report["unknown shop"] == {"succeeded": False, "runs": ["aborted"] * 2 + ["committed"] * 2}
    assert "CHECK_FAILED" in report["log"]
    for name, expected in [("shops", [{"id": 1}]), ("sales", [{"shop": 1}] * 2)]:
        (metadata,) = tmp_path.glob(f"main/db/{name}-*/metadata/*.metadata.json")
        readers.assert_same_rows(readers.read_iceberg(metadata), expected)
