"""A server whose catalog the engines use, and the examples of docs/engines.md pointed at it."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
from pyiceberg.catalog import load_catalog

from harness import REPO
from harness.replica import HTTP, Replica
from harness.tokens import token, tokens

ORDERS = pyarrow.csv.read_csv(REPO / "examples/orders.csv")
PRINCIPALS = {"analyst": {"read": ["db.*"]}, "owner": {"admin": ["*"]}}
# The server's own warehouse, and a ledger catalog.
CATALOGS = ("lakerun", "main")


class Served(Replica):
    """It has `db.orders`, which `analyst` may read, and `private.orders`. Its `client` is `owner`, an admin."""

    def __init__(self, root: Path):
        catalogs = {"main": {"type": "ledger", "warehouse": root / "main"}}
        super().__init__(root, HTTP | tokens(root, PRINCIPALS) | {"catalogs": catalogs})

    def __enter__(self):
        self.start().client.close()
        self.client = self.caller("owner")
        for table in ("db.orders", "private.orders"):
            self.client.write(table, ORDERS)
        return self

    def examples(self, engine: str, principal: str = "analyst") -> list[str]:
        """The code blocks under the engine's heading."""
        section = (REPO / "docs/engines.md").read_text().split(f"\n## {engine}\n")[1].split("\n## ")[0]
        section = section.replace("127.0.0.1:9090", self.http_address).replace("analyst", principal)
        section = re.sub(r"(?<=[:'\"])TOKEN|(?<=Bearer )TOKEN", token(principal), section)
        return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)

    def read(self, catalog: str, table: str) -> pa.Table:
        """As PyIceberg reads it."""
        client = load_catalog(catalog, uri=f"{self.http_url}/iceberg", warehouse=catalog, token=token("owner"))
        return client.load_table(table).scan().to_arrow()
