"""librdkafka's mock cluster, and a fake schema registry. No package of Apache Kafka or of a registry is at hand.

The mock speaks the real protocol on loopback. It has no SASL or TLS, hands out aborted records, cannot add a partition
to a topic, and keeps about 5 MB in each partition.
"""

import ctypes
import io
import json
import re
from collections.abc import Iterable
from urllib.parse import unquote

import confluent_kafka
import fastavro
from confluent_kafka import Consumer, Producer, TopicPartition

from testbed import web

WAIT_SECONDS = 60
PRODUCER = 0

# The Python module does not wrap the mock's controls, but it links the library that has them.
_library = ctypes.CDLL(confluent_kafka.cimpl.__file__)
_library.rd_kafka_conf_new.restype = ctypes.c_void_p
_library.rd_kafka_new.restype = ctypes.c_void_p
_library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
_library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p


def _encoded(value: object) -> bytes | str | None:
    return value if isinstance(value, bytes | str | None) else json.dumps(value)


class Kafka:
    """One broker, which lives as long as its `with` block."""

    def __init__(self):
        settings = ctypes.c_void_p(_library.rd_kafka_conf_new())
        no_message = (None, ctypes.c_size_t(0))
        _library.rd_kafka_conf_set(settings, b"log_level", b"0", *no_message)
        self._owner = ctypes.c_void_p(_library.rd_kafka_new(PRODUCER, settings, *no_message))
        self._cluster = ctypes.c_void_p(_library.rd_kafka_mock_cluster_new(self._owner, 1))
        self.brokers = _library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()

    def _control(self, name: str, *arguments: object) -> None:
        code = getattr(_library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)
        assert code == 0, f"{name} failed with {code}"

    def create_topic(self, topic: str, partitions: int = 1) -> None:
        self._control("topic_create", topic.encode(), partitions, 1)

    def delete_topic(self, topic: str) -> None:
        self._control("topic_delete", topic.encode())

    def expire(self, topic: str, before: int, partition: int = 0) -> None:
        """Removes the records before an offset, as retention does."""
        self._control("partition_delete_records", topic.encode(), partition, ctypes.c_int64(before))

    def stop(self) -> None:
        self._control("broker_set_down", 1)

    def start(self) -> None:
        self._control("broker_set_up", 1)

    def send(self, topic: str, values: Iterable[object], partition: int = 0, **settings: object) -> None:
        """Each is a value, or a tuple of a key and a value. What is not bytes, text or None goes as JSON.

        A `partition` of -1 chooses by the key. `settings` are the producer's.
        """
        producer = Producer({"bootstrap.servers": self.brokers, "log_level": 0, **settings})
        failures = []
        for each in values:
            key, value = map(_encoded, each if isinstance(each, tuple) else (None, each))
            producer.produce(topic, value, key, partition, on_delivery=lambda error, _: failures.append(error))
        assert producer.flush(WAIT_SECONDS) == 0 and not any(failures), failures

    def _consumer(self, group: str) -> Consumer:
        return Consumer({"bootstrap.servers": self.brokers, "group.id": group, "log_level": 0})

    def group_offset(self, group: str, topic: str) -> int:
        """In the first partition."""
        with self._consumer(group) as consumer:
            return consumer.committed([TopicPartition(topic, 0)], WAIT_SECONDS)[0].offset

    def set_group_offset(self, group: str, topic: str, offset: int) -> None:
        with self._consumer(group) as consumer:
            consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _library.rd_kafka_mock_cluster_destroy(self._cluster)
        _library.rd_kafka_destroy(self._owner)


class Registry(web.Server):
    """A fake of the calls of Confluent's schema registry that register a schema and fetch one."""

    def __init__(self):
        self._schemas: list[dict] = []
        self._subjects: dict[str, dict] = {}
        self._named_types: dict = {}
        super().__init__()

    def register(self, schema: object, subject: str = "", **more: object) -> int:
        """Returns its id. Only a subject's last schema can be fetched by that name."""
        self._schemas.append({"schema": schema if isinstance(schema, str) else json.dumps(schema), **more})
        self._subjects[subject] = self._schemas[-1]
        return len(self._schemas)

    def writer(self, schema: dict, subject: str = "", **more: object):
        """Registers a schema, and returns a function that frames a value as fastavro writes it."""
        header = b"\0" + self.register(schema, subject, **more).to_bytes(4)
        parsed = fastavro.parse_schema(schema, self._named_types if subject or more else {})

        def write(value: object) -> bytes:
            body = io.BytesIO()
            fastavro.schemaless_writer(body, parsed, value)
            return header + body.getvalue()

        return write

    def serve(self, request: web.Request) -> web.Reply:
        if found := re.fullmatch(r"/schemas/ids/(\d+)", request.path):
            if 1 <= int(found[1]) <= len(self._schemas):
                return web.Reply.of(self._schemas[int(found[1]) - 1])
            return web.Reply.of({"error_code": 40403, "message": "Schema not found"}, 404)
        if found := re.fullmatch(r"/subjects/([^/]+)/versions/1", request.path):
            return web.Reply.of(self._subjects[unquote(found[1])])
        if request.matches(r"^POST /subjects/[^/]+/versions"):
            return web.Reply.of({"id": self.register(request.json()["schema"])})
        return web.Reply.of({"error_code": 404, "message": "HTTP 404 Not Found"}, 404)
