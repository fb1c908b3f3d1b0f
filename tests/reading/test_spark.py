"""lakerun gives the answers that real Spark gave, apart from the differences that the manual lists."""

import json

import pyarrow as pa
import pyarrow.flight as fl

from harness import reason
from reading import spark

REFUSED = [
    "sqrt(-1)",
    "'1' + 1",
    "'abc' RLIKE 'a(?=b)'",
    "hash('a')",
    "to_json(named_struct('a', 1))",
    "months_between(DATE '2024-03-01', DATE '2024-01-01')",
    "concat(array(1), array(2))",
    "sequence(1, 3)",
    "SELECT count(DISTINCT g, n) FROM t",
    "SELECT n FROM t EXCEPT ALL SELECT 2 ORDER BY 1",
    "SELECT n FROM t INTERSECT ALL SELECT 2 ORDER BY 1",
    "SELECT x FROM t LATERAL VIEW explode(array(n)) e AS x WHERE s = 'v'",
    "SELECT * FROM (SELECT g, n FROM t) PIVOT (sum(n) FOR g IN ('a', 'b'))",
    "SELECT n + 1 AS m, m + 1 FROM t WHERE s = 'v'",
    "SELECT s FROM t LEFT JOIN VALUES (1), (2) AS a(n) USING (n) WHERE a.n IS NULL ORDER BY s",
]
DIFFERENCES = dict.fromkeys(REFUSED, "error") | {
    "2147483647 + 1": [[2147483648]],
    "2.0 / 3": [["decimal 0.6666666666666666666667"]],
    "CAST(1e10 AS STRING)": [["10000000000.0"]],
    "CASE WHEN NULL THEN 1 ELSE 2 END": [[2]],
    "DATE '2024-03-01' - DATE '2024-02-01'": [[29]],
    "array(1, 2, 3)[3]": [[None]],
    "array_position(array(5, 6), 7)": [[None]],
}


def answer(client, case):
    try:
        found = client.sql(spark.statement(case))
    except (pa.ArrowException, fl.FlightError) as error:
        assert reason(error) in ("INVALID_SQL", "BAD_VALUE"), (case, error)
        return "error"
    return [spark.plain(row) for row in zip(*(column.to_pylist() for column in found.columns), strict=True)]


def test_the_differences_are_the_known_ones(client):
    theirs = json.loads(spark.ANSWERS.read_text())
    ours = {case: answer(client, case) for case in spark.cases()}
    assert {case: found for case, found in ours.items() if found != theirs[case]} == DIFFERENCES
