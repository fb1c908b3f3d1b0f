"""The Python package's keywords and results, which must stay in step with the protocol."""

import dataclasses
import datetime
import inspect
import json
import pickle
import re
import typing

import pyarrow as pa
import pytest

import lakerun
from harness import REPO
from harness.note_rows import rows
from lakerun import Lake, errors, maintenance, messages, options, results

PROTO = "".join(file.read_text() for file in (REPO / "proto/lakerun/v1").glob("*.proto"))
TYPES = {"string": str, "bool": bool, "double": float} | dict.fromkeys(("uint32", "uint64", "int64"), int)
RUN = {"format", "checks", "sequence"}
SENDING = {"data", "progress", "exclude_columns"}
READ = {"format", "after_version", "after_timestamp", "keys"}
# Each method's message, the parameters that are no field of it, and the fields that are no parameter.
REQUESTS = {
    Lake.run: ("BeginRunRequest", RUN, set()),
    Lake.write: ("BeginRunRequest", RUN | SENDING, set()),
    Lake.import_files: ("BeginRunRequest", {"format", "sources"}, set()),
    Lake.merge: ("Merge", SENDING | {"table", "checks", "run"}, set()),
    Lake.commit_runs: ("CommitRunsRequest", {"checks"}, set()),
    Lake.runs: ("ListRunsRequest", set(), {"page_token"}),
    Lake.plan: ("ReadRequest", READ, {"changes"}),
    Lake.read: ("ReadRequest", READ | {"limit"}, {"changes"}),
    Lake.scan: ("ReadRequest", {"format"}, {"changes", "splits"}),
    Lake.sql: ("SqlRequest", set(), set()),
    Lake.tables: ("ListTablesRequest", set(), {"page_size", "page_token"}),
    Lake.register_tables: ("RegisterTablesRequest", set(), set()),
    Lake.describe: ("DescribeTableRequest", set(), set()),
    Lake.history: ("GetTableHistoryRequest", set(), set()),
    Lake.alter_table: ("AlterTableRequest", set(), set()),
    Lake.health: ("GetTableHealthRequest", set(), set()),
    Lake.compact: ("CompactTableRequest", set(), set()),
    Lake.rewrite_manifests: ("RewriteManifestsRequest", set(), set()),
    Lake.delete_rows: ("DeleteRowsRequest", set(), set()),
    Lake.expire_versions: ("ExpireVersionsRequest", {"retain"}, {"retain_seconds"}),
    Lake.remove_orphans: ("RemoveOrphansRequest", {"retain"}, {"retain_seconds"}),
    Lake.restore: ("RestoreTableRequest", set(), set()),
    Lake.fast_forward: ("FastForwardRequest", set(), set()),
    Lake.set_policy: ("Policy", {"table", "retain", "interval"}, set()),
    Lake.create_pipe: ("Pipe", set(), set()),
    Lake.update_pipe: ("Pipe", set(), set()),
    Lake.resume_pipe: ("ResumePipeRequest", set(), set()),
    Lake.recopy_pipe: ("PipeTablesRequest", set(), set()),
    Lake.verify_pipe: ("PipeTablesRequest", set(), set()),
}
# The classes whose message has another name.
MESSAGES = {"TableInfo": "Table", "RunDetails": "Run", "StreamInfo": "Stream", "ProducerStatus": "Producer"}
MESSAGES |= {"Verification": "VerifyPipeResponse", "Alteration": "AlterTableResponse"}
RESULTS = [*messages.Message.__subclasses__(), maintenance.Report, maintenance.Alteration, maintenance.SizeClass]
RESULTS += [results.Verification]


def body(kind, name):
    return re.search(rf"^{kind} {name} {{(.*?)^}}", PROTO, re.MULTILINE | re.DOTALL)[1]


def fields(message):
    """Each field's label and type."""
    found = re.findall(r"^  (optional |repeated )?(map<.*>|\w+) (\w+) = \d+;", body("message", message), re.MULTILINE)
    return {name: (label.strip(), kind) for label, kind, name in found}


def parameters(method):
    return {name: it for name, it in inspect.signature(method).parameters.items() if name not in ("self", "unlisted")}


def choices(annotation):
    literals = [it for it in (annotation, *typing.get_args(annotation)) if typing.get_origin(it) is typing.Literal]
    return {value for literal in literals for value in typing.get_args(literal)}


def enum_values(name):
    unspecified, *values = re.findall(r"^  (\w+) = \d+;", body("enum", name), re.MULTILINE)
    return {value.removeprefix(unspecified.removesuffix("UNSPECIFIED")).lower() for value in values}


@pytest.mark.parametrize("method", REQUESTS, ids=lambda method: method.__name__)
def test_each_field_of_a_request_is_a_keyword_of_its_type(method):
    message, own, hidden = REQUESTS[method]
    declared = fields(message)

    assert parameters(method).keys() == (declared.keys() - hidden) | own
    for name in declared.keys() - hidden - {"progress", "timestamp"}:
        label, kind = declared[name]
        annotation = parameters(method)[name].annotation
        if kind in TYPES and label != "repeated":
            assert annotation in (TYPES[kind], TYPES[kind] | None), name
        elif kind == "Action":
            assert set() < choices(annotation) < enum_values(kind), name
        elif f"enum {kind} " in PROTO:
            assert choices(annotation) == enum_values(kind), name


@pytest.mark.parametrize("method", REQUESTS, ids=lambda method: method.__name__)
def test_each_keyword_is_explained(method):
    own = method.__doc__
    texts = [own, *(getattr(Lake, name).__doc__ for name in re.findall(r"as in `(\w+)`", own))]
    keywords = [name for name, it in parameters(method).items() if it.kind == it.KEYWORD_ONLY]

    assert [it for it in keywords if f"`{it}`" not in own and not any(f"  {it}: " in text for text in texts)] == []


@pytest.mark.parametrize(
    ("keywords", "method", "others"),
    [
        (options.RunOptions, Lake.run, {"table", "mode", "checks"}),
        (options.Merge, Lake.merge, SENDING | {"table", "checks", "run"}),
        (options.PolicyOptions, Lake.set_policy, {"table"}),
    ],
)
def test_a_dict_of_options_has_the_keywords_of_its_method(keywords, method, others):
    assert keywords.__annotations__.keys() == parameters(method).keys() - others


@pytest.mark.parametrize("result", RESULTS, ids=lambda result: result.__name__)
def test_each_field_of_a_reply_is_an_attribute_of_its_type(result):
    declared = fields(MESSAGES.get(result.__name__, result.__name__))
    annotations = inspect.get_annotations(result)

    assert annotations.keys() == declared.keys()
    for name, (label, kind) in declared.items():
        if name.endswith("_at"):
            assert annotations[name] in (datetime.datetime, datetime.datetime | None), name
        elif plain := TYPES.get(kind):
            assert annotations[name] == {"": plain, "optional": plain | None, "repeated": list[plain]}[label], name
        elif f"enum {kind} " in PROTO and annotations[name] is not str:
            assert choices(annotations[name]) - {"unspecified"} == enum_values(kind), name


def read_all(value):
    """Converts every attribute, at every depth."""
    if isinstance(value, messages.Message):
        return {name: read_all(getattr(value, name)) for name in inspect.get_annotations(type(value))}
    return list(map(read_all, value)) if isinstance(value, list) else value


def assert_is_the_json(result, reply):
    assert isinstance(result, dict)
    assert result == reply == json.loads(json.dumps(result))
    assert read_all(pickle.loads(pickle.dumps(result))) == read_all(result)
    assert repr(result).startswith(f"{type(result).__name__}(")


def test_results_have_integers_and_times_and_are_still_the_json(lake, table):
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=2)
    run = lake.write(table.name, rows(1, 2), format=table.fmt)
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
    named = {"table": {"name": table.name}}

    described = lake.describe(table.name)
    (commit,) = lake.history(table.name)
    details = lake.attach(run.run_id).info().details

    assert_is_the_json(described, lake.connection.call("DescribeTable", **named))
    assert_is_the_json(commit, lake.connection.call("GetTableHistory", **named)["commits"][0])
    assert_is_the_json(details, lake.connection.call("GetRun", run_id=run.run_id))
    assert (described.version, described["version"], commit.version) == (run.version, str(run.version), run.version)
    assert (described.table.format, described.schema.names) == (table.fmt, ["id", "note"])
    assert start < run.created_at <= run.finished_at < end
    assert start < commit.committed_at < end
    assert (details.expires_at, details.streams[0].attempts[0].rows, details["rows"]) == (None, 2, "2")
    assert json.loads(json.dumps(dataclasses.asdict(run)))["details"] == run.details
    assert lake.read(table.name, timestamp=end).num_rows == 2
    merged = lake.merge(table.name, rows(2, 3), "id").merged
    assert (merged.inserted, merged["updated"]) == (1, 1)


def test_a_pipe_keeps_what_an_update_leaves_out_and_drops_what_is_none(lake, iceberg):
    name = iceberg.name.replace(".", "-")
    lake.create_pipe(name, f"s.t,{iceberg.name}", time_column="at", maintenance={"retain": datetime.timedelta(days=1)})
    with lake.producer(name, "p") as producer:
        producer.send([{"_table": "s.t", "_position": 2**53 + 1, "id": 1}])

    status = lake.pipe_status(name)
    updated = lake.update_pipe(name, maintenance=None, upload_policy="eventcount:5").pipe
    lake.delete_pipe(name)

    assert_is_the_json(status, dict(status))
    assert (status.producers[0].position, status["producers"][0]["position"]) == (2**53 + 1, str(2**53 + 1))
    assert status.pipe.maintenance.retain_seconds == 86400
    assert (updated.maintenance, updated.upload_policy, updated.time_column) == (None, "eventcount:5", "at")


def test_a_policy_is_typed_wherever_it_comes(lake, iceberg):
    lake.write(iceberg.name, rows(1))

    status = lake.set_policy(iceberg.name, retain_seconds=60, sort_by="id")

    assert (status.policy.retain_seconds, status["policy"]["retain_seconds"]) == (60, "60")
    assert lake.health(iceberg.name).policy.policy.sort_by == ["id"]
    assert lake.remove_policy(iceberg.name).policy is None


def test_a_field_that_an_older_server_lacks_is_empty():
    status = results.ProducerStatus({"name": "p"})

    assert (status.backlog, status.retained_wal_bytes, status.lanes, status.tables) == (0, None, {}, [])


def test_the_protocols_own_forms_are_still_taken(lake, delta):
    lake.write(delta.name, rows(1), format="delta", lease_seconds="60", branch=None, partition_by=("id",))

    changes = lake.read(delta.name, changes={"after_version": "-1"}, columns=[{"name": "id", "type": "string"}])

    assert changes["id"].to_pylist() == ["1"]
    with pytest.raises(errors.InvalidRequest, match="colums"):
        lake.read(delta.name, colums=["id"])


def test_one_text_is_a_list_of_one(lake, iceberg):
    lake.write(iceberg.name, rows(1), partition_by="note", checks="id > 0")

    with pytest.raises(errors.CheckFailed, match="id > 5"):
        lake.merge(iceberg.name, rows(2), "id", checks="id > 5", run={"checks": "id > 0"})

    assert lake.describe(iceberg.name).partition_by == ["note"]
    assert lake.read(iceberg.name, columns="note") == pa.table({"note": ["row 1"]})
    iceberg.assert_ids(1)


def test_type_checkers_are_told_that_the_package_is_typed():
    assert (REPO / "client/python" / lakerun.__name__ / "py.typed").is_file()
