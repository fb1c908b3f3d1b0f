"""The manual's sources, from the chart's ConfigMap to a mirrored table."""

import re
import tomllib

import pytest
import yaml

from deploy.chart import pod_spec, render
from deploy.container import Container
from harness import REPO, readers
from harness.database import Database


@pytest.mark.long
def test_a_source_takes_its_url_from_a_mounted_secret(postgres, tmp_path):
    examples = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (REPO / "docs/deployment.md").read_text(), re.S))
    (values,) = [example for example in examples if "sources" in example.get("config", {})]
    # The Kafka source names a broker that is not this test's.
    del values["config"]["sources"]["clicks"], values["config"]["pipes"]["clicks"]
    objects = render(tmp_path, values)
    config = objects["ConfigMap/lakerun"]["data"]["lakerun.toml"]
    (container,) = pod_spec(objects["Deployment/lakerun"])["containers"]
    (mount,) = [it["mountPath"] for it in container["volumeMounts"] if it["name"].startswith("secret-")]
    assert tomllib.loads(config)["sources"]["shop"]["url"] == {"file": f"{mount}/url"}
    database = Database(postgres)
    database.sql("CREATE TABLE items (id int PRIMARY KEY)", "INSERT INTO items VALUES (1), (2)")
    (tmp_path / "url").write_text(f"{database.url}\n")
    (tmp_path / "lakerun.toml").write_text(config.replace(mount, str(tmp_path)))

    args = ["serve", "--listen=0.0.0.0:50051", f"--config={tmp_path}/lakerun.toml"]
    with Container(tmp_path / "pod", args, {}) as pod:
        status = pod.client.call("SyncPipe", name="shop")

    database.assert_equals("items", readers.iceberg_table(pod.warehouse / "shop/items").scan().to_arrow())
    assert database.url not in f"{status}{pod.log()}"
