"""Debezium's embedded engine, with Kafka Connect's own converters."""

import base64
import json
from pathlib import Path

from testbed import fetch
from testbed.process import Conversation


def command() -> list[object]:
    return fetch.java_command(Path(__file__).parent, fetch.debezium_jars(), "Engine")


class Debezium(Conversation):
    """It captures the database at the JDBC URL `url`, and runs statements there."""

    def __init__(self, folder: Path, url: str):
        super().__init__(command(), folder)
        self._url = url

    def _call(self, command: str, **arguments: object):
        return self.ask(json.dumps({"command": command, **arguments}))

    def sql(self, statement: str) -> list[dict[str, str | None]]:
        """Values are the driver's text, and binary ones are hexadecimal."""
        return self._call("sql", url=self._url, statement=statement)

    def start(self, settings: dict[str, object]) -> None:
        """`settings` are the connector's."""
        own = {"name": "test", "offset.storage.file.filename": "offsets", "poll.interval.ms": 50}
        self._call("start", settings={key: str(value) for key, value in (own | settings).items()})

    def topics(self) -> list[str]:
        """Of each record so far. Raises if the engine has ended."""
        return self._call("topics")

    def records(self, converter: str, settings: dict[str, str]) -> list[tuple[str, bytes | None, bytes | None]]:
        """The topic, key and value of each record so far, as the class `converter` writes them."""
        found = self._call("records", converter=converter, settings=settings)
        return [(topic, *(part and base64.b64decode(part) for part in parts)) for topic, *parts in found]
