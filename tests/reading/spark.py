"""Statements to hold against real Spark. With `pyspark` installed, running this file records its answers."""

import datetime
import decimal
import json
import os
import time
from pathlib import Path

ANSWERS = Path(__file__).with_name("spark_answers.json")
TABLE = """WITH t AS (SELECT * FROM VALUES
    ('v', 'a', 1, 1.00), ('w', 'a', 2, 0.50), ('x', 'b', 2, 0.55), ('y', 'b', NULL, NULL), ('z', NULL, 5, NULL)
    AS v(s, g, n, d))"""


def cases() -> list[str]:
    return Path(__file__).with_name("spark_cases.txt").read_text().splitlines()


def statement(case: str) -> str:
    return f"{TABLE} {case}" if case.startswith("SELECT") else f"SELECT {case}"


def plain(value: object) -> object:
    """A value as JSON. Integers are equal whatever their width, and decimals whatever their scale."""
    if hasattr(value, "asDict"):
        value = value.asDict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return f"decimal {value.normalize():f}"
    if isinstance(value, datetime.datetime):
        return f"timestamp {value.replace(tzinfo=None)}"
    return value if value is None or type(value) in (bool, int, str) else f"{type(value).__name__} {value}"


def record() -> None:
    import pyspark

    os.environ |= {"TZ": "UTC", "SPARK_LOCAL_IP": "127.0.0.1"}
    time.tzset()
    settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "1", "spark.sql.session.timeZone": "UTC"}
    spark = pyspark.sql.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    answers: dict[str, object] = {"version": spark.version}
    for case in cases():
        try:
            answers[case] = [plain(list(row)) for row in spark.sql(statement(case)).collect()]
        except pyspark.errors.PySparkException:
            answers[case] = "error"
    lines = (f"{json.dumps(case)}: {json.dumps(answer)}" for case, answer in answers.items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
