"""Real Debezium reads real databases, and its records go through librdkafka's mock. The schema registry is a fake."""

import contextlib
import itertools
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from harness import wait_until
from testbed.debezium import Debezium
from testbed.kafka import Registry
from testbed.mysql import MySql

pytestmark = pytest.mark.long

COMMON = "id INT PRIMARY KEY, name TEXT, total DECIMAL(20, 8), weight DOUBLE PRECISION, due DATE, body TEXT"
OWN_COLUMNS = {
    "postgres": "placed TIMESTAMP(6), paid TIMESTAMPTZ, digest BYTEA, ratio NUMERIC",
    "mysql": "placed DATETIME(6), paid TIMESTAMP(6) NULL, digest VARBINARY(8), ratio DECIMAL(50, 3)",
}
BYTES = {"postgres": "'\\x00ff'", "mysql": "x'00ff'"}
# From the JDBC driver's text to the value in the table. Other columns stay text.
READERS = {
    "id": int,
    "line": int,
    "quantity": int,
    "total": Decimal,
    "weight": float,
    "due": date.fromisoformat,
    "placed": datetime.fromisoformat,
    "paid": lambda text: (moment := datetime.fromisoformat(text)).replace(tzinfo=moment.tzinfo or UTC),
    "digest": bytes.fromhex,
}
CHANGES = [
    "UPDATE orders SET name = 'changed', total = 0 WHERE id % 3 = 0",
    "DELETE FROM orders WHERE id % 5 = 0",
    "INSERT INTO orders (id) VALUES (5), (100)",
    "UPDATE orders SET id = 101 WHERE id = 100",
    "UPDATE orders SET due = NULL, digest = NULL WHERE id = 1",
    "ALTER TABLE orders ADD COLUMN note TEXT",
    "UPDATE orders SET note = 'late' WHERE id = 2",
    "INSERT INTO items VALUES (1, 1, 1), (1, 2, 2), (2, 1, 3)",
    "UPDATE items SET quantity = quantity + 10 WHERE line = 1",
    "DELETE FROM items WHERE id = 1 AND line = 1",
    "INSERT INTO marks VALUES (1)",
]
SETTINGS = {
    "database.hostname": "127.0.0.1",
    "topic.prefix": "cdc",
    "provide.transaction.metadata": "true",
    "heartbeat.interval.ms": 500,
    "schema.name.adjustment.mode": "avro",
}


def start_postgres(request, _started):
    """Returns the JDBC URL and the connector's settings."""
    server = request.getfixturevalue("postgres")
    database = server.create_database()
    url = f"jdbc:postgresql://127.0.0.1:{server.port}/{database}?user=postgres&password={server.password}"
    return url, {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.port": server.port,
        "database.user": "postgres",
        "database.password": server.password,
        "database.dbname": database,
    }


def start_mysql(request, started):
    server = started.enter_context(MySql(request.getfixturevalue("tmp_path_factory").mktemp("mysql")))
    return f"jdbc:mysql://127.0.0.1:{server.port}/public?user=root&createDatabaseIfNotExist=true", {
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.port": server.port,
        "database.user": "root",
        "database.password": "",
        "database.server.id": 2,
        "database.connectionTimeZone": "UTC",
        "database.include.list": "public",
        "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
        "schema.history.internal.file.filename": "history",
    }


def fill(debezium: Debezium, kind: str) -> None:
    debezium.sql(f"CREATE TABLE orders ({COMMON}, {OWN_COLUMNS[kind]})")
    debezium.sql("CREATE TABLE items (id INT, line INT, quantity BIGINT, PRIMARY KEY (id, line))")
    debezium.sql("CREATE TABLE marks (id INT PRIMARY KEY)")
    if kind == "postgres":
        # An update then sends a placeholder for the body.
        debezium.sql("ALTER TABLE orders ALTER body SET STORAGE EXTERNAL")
    rows = (
        f"({n}, 'é {n}', -{n}.00000001, {n}.5, '1969-12-{n:02}', REPEAT('{n:02}', 2000),"
        f" '2026-01-02 03:04:{n:02}.000001', '2026-01-02 03:04:{n:02}.5', {BYTES[kind]}, {n}.125)"
        for n in range(1, 21)
    )
    debezium.sql(f"INSERT INTO orders VALUES {', '.join(rows)}")


@pytest.fixture(scope="module", params=["postgres", "mysql"])
def debezium(request, tmp_path_factory):
    """It has seen a snapshot, and then `CHANGES`."""
    with contextlib.ExitStack() as started:
        url, settings = {"postgres": start_postgres, "mysql": start_mysql}[request.param](request, started)
        engine = started.enter_context(Debezium(tmp_path_factory.mktemp("debezium"), url))
        fill(engine, request.param)
        engine.start(SETTINGS | settings)
        wait_until(lambda: engine.topics().count("cdc.public.orders") == 20, "the snapshot", 180, every=0.2)
        for statement in CHANGES:
            engine.sql(statement)
        wait_until(lambda: "cdc.public.marks" in engine.topics(), "the last change", 180, every=0.2)
        yield engine


def rows_of(debezium: Debezium, table: str) -> list[dict]:
    return [
        {name: None if text is None else READERS.get(name, str)(text) for name, text in row.items()}
        for row in debezium.sql(f"SELECT * FROM {table}")
    ]


@pytest.mark.parametrize("encoding", ["debezium", "avro"])
def test_the_tables_end_equal_to_the_database(debezium, stream, fmt, encoding):
    with Registry() as registry:
        source = {"topic_pattern": ".*", "format": encoding}
        if encoding == "avro":
            source["schema_registry"] = registry.url
            records = debezium.records("io.confluent.connect.avro.AvroConverter", {"schema.registry.url": registry.url})
        else:
            records = debezium.records("org.apache.kafka.connect.json.JsonConverter", {})
        for topic in {topic for topic, *_ in records}:
            stream.kafka.create_topic(topic, 3)
        stream.start(source, mapping="public.%,lake.%", mode="merge")

        for half in records[: len(records) // 2], records[len(records) // 2 :]:
            for topic, own in itertools.groupby(sorted(half, key=lambda it: it[0]), key=lambda it: it[0]):
                stream.kafka.send(topic, [(key, value) for _, key, value in own], partition=-1)
            stream.sync()

    for table, count in ("orders", 18), ("items", 2):
        expected = rows_of(debezium, table)
        assert len(expected) == count
        stream.assert_holds(expected, table)
