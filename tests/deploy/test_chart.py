"""What the chart renders, and what it refuses."""

import re
import tomllib

import pytest
import yaml

from deploy.chart import CHART, EVERYTHING, LEAST, ON_A_CLAIM, pod_spec, render
from harness import REPO
from testbed.kubernetes import helm

OWN_DISK = "on the pod's own disk"
ONE_REPLICA = "a SQLite ledger serves one replica"


def with_source(**source: object) -> dict:
    return LEAST | {"config": {"sources": {"s": source}}}


REFUSALS = {
    "replicas on SQLite": (ON_A_CLAIM | {"replicas": 2}, ONE_REPLICA),
    "replicas on SQLite on a shared claim": (
        ON_A_CLAIM | {"replicas": 2, "persistence": {"enabled": True, "accessMode": "ReadWriteMany"}},
        ONE_REPLICA,
    ),
    "autoscaling on SQLite": (ON_A_CLAIM | {"autoscaling": {"enabled": True, "minReplicas": 1}}, ONE_REPLICA),
    "replicas on one node's claim": (LEAST | {"persistence": {"enabled": True}}, "ReadWriteMany"),
    "no ledger": (LEAST | {"ledger": {}}, "ledger.url must be"),
    "ledger from a variable": (LEAST | {"ledger": {"url": "$(LEDGER)"}}, "ledger.url must be"),
    "ledger with no claim": (LEAST | {"replicas": 1, "ledger": ON_A_CLAIM["ledger"]}, f"ledger.url is {OWN_DISK}"),
    "ledger beside the claim": (ON_A_CLAIM | {"ledger": {"url": "sqlite:///var/spill/ledger.db"}}, OWN_DISK),
    "relative ledger": (ON_A_CLAIM | {"ledger": {"url": "sqlite://data/ledger.db"}}, OWN_DISK),
    "ledger in memory": (ON_A_CLAIM | {"ledger": {"url": "sqlite::memory:"}}, OWN_DISK),
    "password in the URL": (LEAST | {"ledger": {"url": "postgres://u:hunter2@db/l"}}, "passwordSecret"),
    "password in the query": (LEAST | {"ledger": {"url": "postgres://u@db/l?password=hunter2"}}, "passwordSecret"),
    "password in a source's URL": (with_source(url="postgres://u:hunter2@db/shop"), "sources.s.url holds a secret"),
    "password in a source's query": (with_source(url="postgres://u@db/d?password=hunter2"), "s.url holds a secret"),
    "password of a registry": (with_source(schema_registry="https://u:hunter2@r"), "schema_registry holds a secret"),
    "password of Kafka": (with_source(properties={"sasl.password": "hunter2"}), "sasl.password holds a secret"),
    "no warehouse": (LEAST | {"warehouse": ""}, OWN_DISK),
    "warehouse with no claim": (LEAST | {"warehouse": "/data/warehouse"}, f"warehouse may be {OWN_DISK}"),
    "relative warehouse": (ON_A_CLAIM | {"warehouse": "warehouse"}, OWN_DISK),
    "warehouse beside the claim": (ON_A_CLAIM | {"warehouse": "file:///database"}, OWN_DISK),
    "warehouse that leaves the claim": (ON_A_CLAIM | {"warehouse": "/data/../var/spill"}, OWN_DISK),
    "local prefix": (LEAST | {"allow": ["s3://other", "/var/spill"]}, f"allow[1] may be {OWN_DISK}"),
    "two prefixes in one": (LEAST | {"allow": ["s3://other,/var/spill"]}, "allow[0] holds a comma"),
    "local catalog": (
        LEAST | {"config": {"catalogs": {"old": {"type": "hadoop", "warehouse": "/var/spill"}}}},
        f"config.catalogs.old.warehouse may be {OWN_DISK}",
    ),
    "local ledger catalog": (
        LEAST | {"config": {"catalogs": {"main": {"type": "ledger", "warehouse": "/var/spill"}}}},
        f"config.catalogs.main.warehouse may be {OWN_DISK}",
    ),
    "saved table at a variable": (
        LEAST | {"config": {"tables": {"orders": {"path": "${ORDERS}"}}}},
        f"config.tables.orders.path may be {OWN_DISK}",
    ),
    "prefix in the file": (LEAST | {"config": {"allow": ["/var/spill"]}}, "config.allow is set by the chart"),
    "prefix in a variable": (LEAST | {"env": [{"name": "LAKERUN_ALLOW", "value": "/"}]}, "LAKERUN_ALLOW"),
    "no authentication": (LEAST | {"auth": {}}, "auth.allowUnauthenticated"),
    "TLS as authentication": (LEAST | {"auth": {}, "tls": {"secret": "tls"}}, "auth.allowUnauthenticated"),
    "no principals": (LEAST | {"auth": {"tokensSecret": "tokens"}}, "config.principals"),
    "client certificates with no TLS": (LEAST | {"tls": {"clientCertificates": "required"}}, "needs tls.secret"),
    "no image": (LEAST | {"image": {}}, "image.repository"),
    "small budget": (LEAST | {"memory": {"budget": "63Mi"}}, "at least 64Mi"),
    "budget with no unit": (LEAST | {"memory": {"budget": "1024"}}, "/memory/budget"),
    "misspelt value": (LEAST | {"replicaCount": 3}, "replicaCount"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_unsafe_values_are_refused(tmp_path, case):
    values, message = REFUSALS[case]

    done = helm(tmp_path, "template", "lakerun", CHART, values=values, check=False)

    assert done.returncode != 0
    assert message in done.stderr
    assert "hunter2" not in done.stderr


def test_the_chart_passes_lint_and_has_the_version_of_the_binary(tmp_path):
    assert "0 chart(s) failed" in helm(tmp_path, "lint", "--strict", CHART, values=EVERYTHING).stdout
    version = tomllib.loads((REPO / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_examples_of_the_manual_render(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/deployment.md").read_text(), re.DOTALL)

    deployments = [render(tmp_path, yaml.safe_load(example))["Deployment/lakerun"] for example in examples]

    assert [deployment["spec"]["replicas"] for deployment in deployments] == [3, 1, 2]


@pytest.mark.parametrize(
    ("memory", "budget", "container"),
    [
        ({}, "1024MiB", "1792Mi"),
        ({"budget": "512Mi"}, "512MiB", "1024Mi"),
        ({"budget": "16Gi", "headroomPercent": 25}, "16384MiB", "20736Mi"),
    ],
)
def test_the_containers_memory_follows_the_budget(tmp_path, memory, budget, container):
    (lakerun,) = pod_spec(render(tmp_path, LEAST | {"memory": memory})["Deployment/lakerun"])["containers"]

    assert f"--memory={budget}" in lakerun["args"]
    assert lakerun["resources"]["requests"]["memory"] == lakerun["resources"]["limits"]["memory"] == container


def test_a_pod_outlives_its_grace_period(tmp_path):
    values = LEAST | {"shutdown": {"delaySeconds": 7, "graceSeconds": 300}}

    pod = pod_spec(render(tmp_path, values)["Deployment/lakerun"])

    assert "--grace-seconds=300" in pod["containers"][0]["args"]
    assert pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] == 7
    assert pod["terminationGracePeriodSeconds"] > 7 + 300 + 5


def test_two_pods_never_share_sqlite_and_its_claim_is_kept(tmp_path):
    objects = render(tmp_path, ON_A_CLAIM)

    assert objects["Deployment/lakerun"]["spec"]["strategy"] == {"type": "Recreate"}
    assert objects["PersistentVolumeClaim/lakerun"]["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert "PodDisruptionBudget/lakerun" not in objects


def test_what_exists_is_used_and_not_made(tmp_path):
    existing = {"persistence": {"enabled": True, "existingClaim": "lake"}, "serviceAccount": {"existing": "writer"}}

    objects = render(tmp_path, ON_A_CLAIM | existing)

    pod = pod_spec(objects["Deployment/lakerun"])
    assert pod["serviceAccountName"] == "writer"
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "lake"}} in pod["volumes"]
    assert {item["kind"] for item in objects.values()} == {"ConfigMap", "Deployment", "Service"}


def test_the_service_has_the_http_port_only_if_asked(tmp_path):
    def ports(values: dict) -> dict[str, int]:
        service = render(tmp_path, LEAST | values)["Service/lakerun"]
        return {port["targetPort"]: port["port"] for port in service["spec"]["ports"]}

    assert ports({}) == {"grpc": 50051}
    assert ports({"service": {"httpPort": 8181}}) == {"grpc": 50051, "http": 8181}


def test_the_autoscaler_alone_sets_the_number_of_replicas(tmp_path):
    objects = render(tmp_path, EVERYTHING, release="lake")

    assert "replicas" not in objects["Deployment/lake-lakerun"]["spec"]
    assert objects["HorizontalPodAutoscaler/lake-lakerun"]["spec"]["scaleTargetRef"]["name"] == "lake-lakerun"


def test_the_configuration_becomes_toml_unchanged(tmp_path):
    config = {
        "default_catalog": "polaris",
        "limits": {"files_per_run": 2_000_000, "spill_bytes": "1GiB"},
        "principals": {"spiffe://example/a.b": {"write": ["sales.*", "s3://lake/é/*"], "read": []}, "*": {}},
        "catalogs": {"polaris": {"type": "polaris", "warehouse": "sales", "vended_credentials": False}},
        "sources": {
            "shop": {"type": "postgres", "url": "postgres://u:${PASSWORD}@db:5432/shop", "text_columns": ["a.b.c"]},
            "clicks": {"type": "kafka", "properties": {"sasl.password": {"file": "/p"}, "sasl.username": "u"}},
        },
        "profiles": {"lake": {"fs.s3a.access.key": "${KEY}", "odd": 'a "b" \\ <c>\n', "token": {"file": "/t"}}},
    }

    text = render(tmp_path, LEAST | {"config": config})["ConfigMap/lakerun"]["data"]["lakerun.toml"]

    assert tomllib.loads(text) == config
    assert type(tomllib.loads(text)["limits"]["files_per_run"]) is int
