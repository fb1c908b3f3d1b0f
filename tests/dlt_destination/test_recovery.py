"""A pipeline that loses its working folder, its process or its server loads each row once."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from dlt.pipeline.exceptions import PipelineStepFailed

import lakerun
from dlt_destination import killed_job
from dlt_destination.killed_job import source
from dlt_destination.scene import Scene
from harness import REPO, clean_env


def load_and_die(scene, method, call):
    job = {"url": scene.server.url, "options": scene.options, "dataset": scene.dataset, "last": 7}
    env = {name: value for name, value in os.environ.items() if name.startswith(("DLT_", "DATA_WRITER", "RUNTIME__"))}
    done = subprocess.run(
        [sys.executable, killed_job.__file__, json.dumps(job | {"method": method, "call": call})],
        cwd=scene.folder,
        env=clean_env(env | {"PYTHONPATH": str(REPO / "client/python")}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr


def assert_both_loads_landed_once(scene):
    assert scene.rows("n", table="events") == list(range(8))
    assert scene.rows("id") == [0, 2, 7]
    assert scene.rows("value", table="items__tags") == ["0 at 7", "2 at 2", "7 at 7"]
    loads = scene.rows("load_id", table="_dlt_loads")
    assert len(loads) == 2
    assert scene.load_ids("events") == scene.load_ids() == scene.load_ids("items__tags") == loads


@pytest.mark.in_turn("kind")
def test_an_empty_working_folder_gets_its_state_and_schema_back(scene):
    scene.run(source(2)[0].apply_hints(columns={"n": {"description": "Counts up"}}), None)
    scene.empty_working_folder()

    pipeline = scene.pipeline()
    pipeline.run(source(4)[0])

    assert scene.rows("n", table="events") == list(range(5))
    assert pipeline.default_schema.tables["events"]["columns"]["n"]["description"] == "Counts up"


# The first call of `commit_runs` is a dry run. Then come the nested tables, the root tables and the load's record.
@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "method", "call"),
    [
        ("iceberg", "write", 2),
        ("delta", "commit_runs", 1),
        ("iceberg", "commit_runs", 2),
        ("delta", "commit_runs", 3),
        ("iceberg", "commit_runs", 4),
        ("ledger", "commit_runs", 2),
    ],
)
def test_a_killed_load_is_run_again(scene, method, call):
    scene.run(source(2), None)
    load_and_die(scene, method, call)

    scene.run(source(7), None)

    assert_both_loads_landed_once(scene)
    assert list(lakerun.connect(scene.server.url).runs(scene.name("events"), state="open")) == []


@pytest.mark.long
@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize("kind", ["ledger"])
def test_in_a_ledger_catalog_a_killed_load_may_also_lose_its_working_folder(scene, call):
    scene.run(source(2), None)
    load_and_die(scene, "commit_runs", call)
    scene.empty_working_folder()

    scene.run(source(7), None)

    assert scene.rows("n", table="events") == list(range(8))
    assert scene.rows("value", table="items__tags") == ["0 at 7", "2 at 2", "7 at 7"]


@pytest.mark.long
def test_the_state_of_a_load_that_did_not_complete_is_not_restored(iceberg):
    iceberg.run(source(2), None)
    load_and_die(iceberg, "commit_runs", 3)
    iceberg.empty_working_folder()

    pipeline = iceberg.pipeline()
    pipeline.sync_destination()

    assert iceberg.read("_dlt_pipeline_state").num_rows == 2
    assert pipeline.state["sources"]["shop"]["resources"]["events"]["incremental"]["n"]["last_value"] == 2


@pytest.mark.long
def test_a_killed_load_is_run_again_after_the_ledger_was_lost(start_server, tmp_path, fmt, monkeypatch):
    monkeypatch.setattr("lakerun.dlt.loads.HISTORY_PAGE", 2)
    scene = Scene(start_server(), tmp_path, fmt)
    scene.run(source(2), None)
    load_and_die(scene, "commit_runs", 3)
    scene.server.kill()
    for file in scene.server.data_dir.glob("ledger*"):
        file.unlink()
    lake = lakerun.connect(scene.server.start().url)
    assert list(lake.runs()) == []
    for n in (100, 101, 102):
        lake.write(scene.name("events"), {"n": [n]}, "append")

    scene.pipeline().load()

    assert sorted(scene.rows("n", table="events")) == [*range(8), 100, 101, 102]
    assert scene.rows("value", table="items__tags") == ["0 at 7", "2 at 2", "7 at 7"]
    assert scene.read("_dlt_loads").num_rows == 2


@pytest.mark.long
def test_a_copy_of_a_package_adds_nothing(iceberg):
    iceberg.run(source(2), None)
    pipeline = iceberg.pipeline()
    pipeline.extract(source(7))
    pipeline.normalize()
    shutil.copytree(iceberg.folder / "working", iceberg.folder / "copy")
    pipeline.load()
    iceberg.empty_working_folder()
    (iceberg.folder / "copy").rename(iceberg.folder / "working")

    assert len(iceberg.pipeline().load().loads_ids) == 1

    assert_both_loads_landed_once(iceberg)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "fault"), [("iceberg", "kill-after-publish"), ("delta", "kill-before-publish")])
def test_a_load_is_run_again_after_its_server_was_killed(start_server, disk, tmp_path, kind, fault):
    scene = Scene(start_server(env=disk.env), tmp_path, kind)
    scene.run(source(2), None)
    pipeline = scene.pipeline(retry_seconds=0)
    with disk.fault(fault), pytest.raises(PipelineStepFailed, match="Unavailable"):
        pipeline.run(source(7))
    scene.server.restart()

    scene.pipeline().load()

    assert_both_loads_landed_once(scene)


@pytest.mark.long
def test_a_commit_that_storage_has_failed_is_finished_by_the_next_try(start_server, disk, tmp_path):
    scene = Scene(start_server(env=disk.env), tmp_path, "iceberg")
    scene.run(source(2), None)
    with disk.fault("fail-publish"):
        with pytest.raises(PipelineStepFailed, match="Unavailable|OutcomeUnknown"):
            scene.pipeline(retry_seconds=0).run(source(7))
        assert list(lakerun.connect(scene.server.url).runs(state="committing"))
        assert scene.rows("id") == [0, 2]

    scene.pipeline().load()

    assert_both_loads_landed_once(scene)
