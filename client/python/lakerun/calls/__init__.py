"""The methods of `Lake`, by subject.

Their keywords are the protocol's fields. Each also has `**unlisted`, which a type checker refuses and which goes to
the server as it is, so that a program can use an option of a server that is newer than this package.
"""

from collections.abc import Iterator
from typing import Any

from lakerun.connection import Connection, Json
from lakerun.errors import warn


class Calls:
    connection: Connection

    def _change(self, action: str, /, **request: Any) -> Json:
        reply = self.connection.call(action, **request)
        warn(reply.get("warnings", ()))
        return reply

    def _pages(self, action: str, key: str, **request: Any) -> Iterator[Json]:
        page = self.connection.call(action, **request)
        yield from page[key]
        while page["next_page_token"]:
            page = self.connection.call(action, **request, page_token=page["next_page_token"])
            yield from page[key]
