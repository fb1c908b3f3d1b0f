"""Runs one script a line, given as a JSON string, and answers with the rows of its last statement."""

import json
import sys
from pathlib import Path

import duckdb

connection = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
for name in sys.argv[1:]:
    (extension,) = Path(duckdb.__file__).parents[1].rglob(f"{name}.duckdb_extension")
    connection.execute(f"LOAD '{extension}'")

for line in sys.stdin:
    try:
        result = connection.execute(json.loads(line))
        names = [column[0] for column in result.description]
        reply = {"ok": [dict(zip(names, row, strict=True)) for row in result.fetchall()]}
    except duckdb.Error as error:
        reply = {"error": str(error)}
    print(json.dumps(reply, default=str), flush=True)
