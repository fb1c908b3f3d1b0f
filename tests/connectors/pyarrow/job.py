"""The manual's examples and the tests of inputs, on the oldest pyarrow, Polars and DuckDB."""

import json
import os
import re
import sys
from pathlib import Path

import pyarrow as pa
import pytest

repo = Path(sys.argv[1])
for example in re.findall(r"```python\n(.*?)```", (repo / "docs/python.md").read_text(), re.DOTALL):
    exec(example.replace("grpc://127.0.0.1:50051", os.environ["LAKERUN_SERVER"]), {})
alone = ["--noconftest", "--config-file", os.devnull, "-p", "no:cacheprovider"]
assert pytest.main([*alone, str(repo / "tests/core/test_python_shapes.py")]) == 0
Path("report.json").write_text(json.dumps({"pyarrow": pa.__version__}))
