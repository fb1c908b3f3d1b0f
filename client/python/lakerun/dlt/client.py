"""dlt's calls to a destination.

A job only checks its file. The rows are sent when the load completes, since only then are all of a table's files known,
and so a load that fails or is aborted before that has changed no table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import pyarrow as pa
from dlt.common.configuration.container import Container
from dlt.common.destination import DestinationCapabilitiesContext
from dlt.common.destination.client import JobClientBase, RunnableLoadJob, StateInfo, StorageSchemaInfo, WithStateSync
from dlt.common.destination.exceptions import DestinationTerminalException, DestinationUndefinedEntity
from dlt.common.destination.typing import PreparedTableSchema
from dlt.common.destination.utils import resolve_merge_strategy
from dlt.common.json import json
from dlt.common.libs.pyarrow import columns_to_arrow
from dlt.common.schema import Schema, TSchemaTables
from dlt.common.schema.typing import TTableSchema
from dlt.common.schema.utils import get_nested_tables, get_root_table, has_table_seen_data
from dlt.common.storages.load_package import (
    LoadPackageStateInjectableContext,
    ParsedLoadJobFileName,
    commit_load_package_state,
    destination_state,
)
from dlt.destinations.utils import verify_schema_merge_disposition

from lakerun import errors
from lakerun.dlt import merges
from lakerun.dlt.configuration import Configuration
from lakerun.dlt.loads import Load
from lakerun.dlt.tables import LoadTable, Name, quoted, row_count
from lakerun.dlt.writes import Write, plain_write

TRUNCATED = "lakerun_truncated"


class CheckFile(RunnableLoadJob):
    def run(self) -> None:
        try:
            row_count(Path(self._file_path))
        except pa.ArrowInvalid as error:
            raise DestinationTerminalException(f"{self.file_name()} is not a Parquet file: {error}") from error


class Client(JobClientBase, WithStateSync):
    config: Configuration

    def __init__(self, schema: Schema, config: Configuration, capabilities: DestinationCapabilitiesContext):
        super().__init__(schema, config, capabilities)
        self.lake = config.connect()
        self._dataset = config.normalize_dataset_name(schema)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """A `Lake` holds no socket."""

    def initialize_storage(self, truncate_tables: Iterable[str] | None = None) -> None:
        """The first write makes the namespace. Within a load, a table is emptied by the commit that fills it again."""
        if not truncate_tables:
            return
        if LoadPackageStateInjectableContext in Container():
            destination_state()[TRUNCATED] = sorted({*destination_state().get(TRUNCATED, ()), *truncate_tables})
            commit_load_package_state()
            return
        for table in self._stored_tables() & set(truncate_tables):
            self.lake.sql(f"TRUNCATE TABLE {self._name(table).sql}")

    def is_storage_initialized(self) -> bool:
        return bool(self._stored_tables())

    def drop_storage(self) -> None:
        self.drop_tables(*self._stored_tables(), delete_schema=False)

    def drop_tables(self, *tables: str, delete_schema: bool = True) -> None:
        for table in tables:
            self.lake.sql(f"DROP TABLE IF EXISTS {self._name(table).sql}{' PURGE' if self.config.purge else ''}")
        if delete_schema and self.schema.version_table_name in self._stored_tables():
            versions = self._name(self.schema.version_table_name).sql
            sql = f"DELETE FROM {versions} WHERE {self._column('schema_name')} = $name"
            self.lake.sql(sql, parameters={"name": self.schema.name})

    def verify_schema(
        self, only_tables: Iterable[str] | None = None, new_jobs: Iterable[ParsedLoadJobFileName] | None = None
    ) -> list[PreparedTableSchema]:
        tables = super().verify_schema(only_tables or (), new_jobs or ())
        for problem in verify_schema_merge_disposition(self.schema, tables, self.capabilities):
            raise problem
        for table in tables:
            if table["write_disposition"] == "merge":
                merges.check_options(table)
        return tables

    def update_stored_schema(
        self,
        only_tables: Iterable[str] | None = None,
        expected_update: TSchemaTables | None = None,
        force: bool = False,
    ) -> TSchemaTables | None:
        """Stores dlt's schema. A table's own columns change in the commit that brings their rows."""
        update = super().update_stored_schema(only_tables or (), expected_update or {}, force)
        schema = self.schema
        if self.get_stored_schema_by_hash(schema.stored_version_hash) is None:
            info = StorageSchemaInfo(
                version_hash=schema.stored_version_hash,
                schema_name=schema.name,
                version=schema.version,
                engine_version=schema.ENGINE_VERSION,
                inserted_at=datetime.now(UTC),
                schema=json.dumps(schema.to_dict()),
            )
            table = self._table(schema.version_table_name)
            is_new = schema.version_table_name not in self._stored_tables()
            format = self.config.table_format if is_new else None
            self.lake.write(str(table.name), self._row(table, info._asdict()), "append", format=format)
        return update

    def create_load_job(
        self, table: PreparedTableSchema, file_path: str, load_id: str, restore: bool = False
    ) -> RunnableLoadJob:
        return CheckFile(file_path)

    def complete_load(self, load_id: str) -> None:
        load = Load(self.lake, self.config, load_id)
        nested: list[Write] = []
        roots: list[Write] = []
        for root, *children in self._chains(load_id):
            strategy = resolve_merge_strategy(self.schema.tables, root.hints, self.capabilities)
            write = merges.Merge(self.lake, root, strategy).write if strategy and root.files else plain_write
            for table in [root, *children]:
                if not load.has_landed(table):
                    (roots if table is root else nested).append(write(table))
        loads = self._table(self.schema.loads_table_name)
        record = [] if load.has_landed(loads) else [self._load_record(loads, load_id)]
        # A merge finds the old nested rows through the old root rows, so those must outlast them. The record makes the
        # load's pipeline state count, so it needs all the rows.
        load.publish([nested, roots, record])

    def get_stored_schema(self, schema_name: str | None = None) -> StorageSchemaInfo | None:
        return self._newest_schema("schema_name", schema_name)

    def get_stored_schema_by_hash(self, version_hash: str) -> StorageSchemaInfo | None:  # type: ignore[override]
        return self._newest_schema("version_hash", version_hash)

    def get_stored_state(self, pipeline_name: str) -> StateInfo | None:
        """The state of the newest load that has completed."""
        states = self._name(self.schema.state_table_name).sql
        loads = self._name(self.schema.loads_table_name).sql
        load_id = self._column("_dlt_load_id")
        completed = f"SELECT {self._column('load_id')} FROM {loads} WHERE {self._column('status')} = 0"
        named = f"FROM {states} WHERE {self._column('pipeline_name')} = $name"
        # States can be large, so they are not sorted.
        sql = f"SELECT * {named} AND {load_id} = (SELECT max({load_id}) {named} AND {load_id} IN ({completed})) LIMIT 1"
        try:
            rows = self.lake.sql(sql, parameters={"name": pipeline_name}).to_pylist()
        except errors.TableNotFound as error:
            raise DestinationUndefinedEntity(error) from error
        return StateInfo.from_normalized_mapping(rows[0], self.schema.naming) if rows else None

    def _newest_schema(self, column: str, value: str | None) -> StorageSchemaInfo | None:
        condition = f"WHERE {self._column(column)} = $value" if value else ""
        versions = self._name(self.schema.version_table_name).sql
        sql = f"SELECT * FROM {versions} {condition} ORDER BY {self._column('inserted_at')} DESC LIMIT 1"
        try:
            rows = self.lake.sql(sql, parameters={"value": value}).to_pylist()
        except errors.TableNotFound:
            return None
        return StorageSchemaInfo.from_normalized_mapping(rows[0], self.schema.naming) if rows else None

    def _chains(self, load_id: str) -> Iterator[list[LoadTable]]:
        """Each root table that the load changes, followed by those of its nested tables that it may change."""
        package = Container()[LoadPackageStateInjectableContext].storage
        files: dict[str, list[Path]] = defaultdict(list)
        for job in package.get_load_package_jobs(load_id)["completed_jobs"]:
            path = package.get_job_file_path(load_id, "completed_jobs", job.file_name())
            files[job.table_name].append(Path(package.storage.make_full_path(path)))
        truncated = set(destination_state().get(TRUNCATED, ()))
        if unknown := truncated - self.schema.tables.keys():
            raise DestinationTerminalException(
                f'{sorted(unknown)} have left the schema, and cannot be emptied: use refresh="drop_sources"'
            )
        changed = files.keys() | truncated
        for root in sorted({str(get_root_table(self.schema.tables, name)["name"]) for name in changed}):
            is_merged = self.schema.tables[root].get("write_disposition") == "merge"
            names = [
                str(table["name"])
                for table in get_nested_tables(self.schema.tables, root)
                if table["name"] in changed | {root} or (is_merged and has_table_seen_data(table))
            ]
            chain = [self._table(name, files.get(name, ()), name in truncated) for name in names]
            # A resource that has never had a row has no columns, and so no table.
            if chain[0].schema.names:
                yield chain

    def _load_record(self, table: LoadTable, load_id: str) -> Write:
        values = {
            "load_id": load_id,
            "schema_name": self.schema.name,
            "status": 0,
            "inserted_at": datetime.now(UTC),
            "schema_version_hash": self.schema.version_hash,
        }
        return Write(table, "append", {"record": lambda: iter([self._row(table, values)])})

    def _row(self, table: LoadTable, values: Mapping[str, Any]) -> pa.RecordBatch:
        named = {self.schema.naming.normalize_path(column): value for column, value in values.items()}
        return pa.RecordBatch.from_pylist([named], table.schema)

    def _table(self, name: str, files: Iterable[Path] = (), is_truncated: bool = False) -> LoadTable:
        hints = cast(TTableSchema, self.prepare_load_table(name))
        # dlt has checked its required columns. In the table they are optional, so that one can be added at any time.
        schema = pa.schema((it.name, it.type) for it in columns_to_arrow(hints["columns"], self.capabilities, "UTC"))
        return LoadTable(self._name(name), hints, schema, sorted(filter(row_count, files)), is_truncated)

    def _name(self, table: str) -> Name:
        catalog = (self.config.catalog,) if self.config.catalog else ()
        return Name((*catalog, self._dataset, table))

    def _column(self, name: str) -> str:
        return quoted(self.schema.naming.normalize_path(name))

    def _stored_tables(self) -> set[str]:
        names = (name.split(".") for name in self.lake.tables(self._dataset, self.config.catalog or ""))
        return {parts[-1] for parts in names if parts[-2] == self._dataset}
