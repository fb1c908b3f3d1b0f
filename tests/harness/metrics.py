"""The metrics that the manual lists and those that a server has, each with its labels."""

import re

from prometheus_client.parser import text_string_to_metric_families

from harness import REPO
from harness.replica import Replica

Metrics = dict[str, set[str]]


def _chosen(metrics: Metrics, of_pipes: bool) -> Metrics:
    return {name: labels for name, labels in metrics.items() if name.startswith("lakerun_pipe_") == of_pipes}


def documented_metrics(*, of_pipes: bool) -> Metrics:
    lines = re.findall(r"^\| (`lakerun_.*?) \|(.*?)\|", (REPO / "docs/operations.md").read_text(), re.MULTILINE)
    # After a colon come a label's values.
    labelled = [(names, set(re.findall(r"`(\w+)`", re.sub(r":[^;]*", "", labels)))) for names, labels in lines]
    return _chosen({name: labels for names, labels in labelled for name in re.findall(r"\w+", names)}, of_pipes)


def served_metrics(replica: Replica, *, of_pipes: bool) -> Metrics:
    metrics = {}
    for family in text_string_to_metric_families(replica.http("/metrics").body.decode()):
        if family.name.startswith("lakerun_"):
            name = f"{family.name}_total" if family.type == "counter" else family.name
            metrics[name] = {label for sample in family.samples for label in sample.labels} - {"le"}
    return _chosen(metrics, of_pipes)
