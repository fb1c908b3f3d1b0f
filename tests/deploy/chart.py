"""The chart, and sets of values for it."""

from pathlib import Path

import yaml

from harness import REPO
from testbed.kubernetes import helm

CHART = REPO / "deploy/helm/lakerun"

LEAST = {
    "image": {"repository": "registry.example/lakerun"},
    "warehouse": "s3://lake/warehouse",
    "ledger": {"url": "postgres://lakerun@postgres.example/lakerun"},
    "auth": {"allowUnauthenticated": True},
}

ON_A_CLAIM = LEAST | {
    "replicas": 1,
    "persistence": {"enabled": True},
    "warehouse": "/data/warehouse",
    "ledger": {"url": "sqlite:///data/ledger.db"},
}

EVERYTHING = LEAST | {
    "image": {"repository": "registry.example/lakerun", "tag": "7", "pullSecrets": ["registry"]},
    "allow": ["gs://scratch"],
    "ledger": LEAST["ledger"] | {"passwordSecret": "ledger"},
    "persistence": {"enabled": True, "accessMode": "ReadWriteMany", "storageClass": "nfs"},
    "tls": {"secret": "certificate", "clientCertificates": "optional"},
    "auth": {"tokensSecret": "tokens", "jwt": {"jwks": "https://id.example/keys", "issuer": "id", "audience": "lake"}},
    "config": {"principals": {"*": {"read": ["*"]}}},
    "envSecrets": ["storage"],
    "fileSecrets": ["google", "database.ca"],
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "lake"}],
    "cpu": {"request": 0.5, "limit": 4},
    "spill": {"size": "100Gi", "storageClass": "fast"},
    "log": {"filter": "debug"},
    "listenHost": "[::]",
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"example.com/internal": "true"}},
    "autoscaling": {
        "enabled": True,
        "metrics": [
            {
                "type": "Pods",
                "pods": {
                    "metric": {"name": "lakerun_open_streams"},
                    "target": {"type": "AverageValue", "averageValue": "50"},
                },
            }
        ],
    },
    "disruptionBudget": {"maxUnavailable": "25%"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True},
    "dashboard": {"enabled": True},
    "serviceAccount": {"annotations": {"example.com/role": "lake"}},
    "userId": None,
    "podLabels": {"team": "data"},
    "podAnnotations": {"example.com/note": "1"},
    "nodeSelector": {"pool": "data"},
    "tolerations": [{"key": "data", "operator": "Exists"}],
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
}


def render(home: Path, values: dict, release: str = "lakerun") -> dict[str, dict]:
    """The chart's objects, by `Kind/name`."""
    text = helm(home, "template", release, CHART, values=values).stdout
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(text) if item}


def pod_spec(deployment: dict) -> dict:
    return deployment["spec"]["template"]["spec"]
