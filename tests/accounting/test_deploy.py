"""The files in deploy/ name only metrics, labels and settings that exist."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from serving.cli import serve
from serving.ledger.keys import change_team
from serving.ledger.opening import opened
from tests.accounting.books import add_key
from tests.accounting.programs import require
from tests.accounting.rig import chat, model
from tests.gateway.harness import until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SCALING_QUERY = yaml.safe_load((DEPLOY / "keda.yaml").read_text())["spec"]["triggers"][0]["metadata"]["query"]


def test_every_metric_and_label_that_is_named_exists_and_every_metric_is_described(site, engines, sqlite_ledger):
    user = {"authorization": f"Bearer {add_key(sqlite_ledger, joules=1e9, team='search')}"}
    scraper = {"authorization": f"Bearer {add_key(sqlite_ledger, 'prometheus', metrics_only=True)}"}
    with opened(sqlite_ledger) as database:
        change_team(database, "search", budget_joules=1e9)
    gateway = site.gateway(
        settings={"models": [model(engines(), metered=True)], "accounting": {"ledger": sqlite_ledger}}
    )
    gateway.chat()
    with ThreadPoolExecutor(8) as pool:
        held = user | {"x-sweetspot-deadline-s": "0.1"}
        list(pool.map(lambda _: gateway.post("/v1/chat/completions", chat(150, stream=True), held), range(8)))
    text = until(lambda: "drift_ratio{" in (text := gateway.get("/metrics", scraper).data.decode()) and text)
    labels = {each.name: set(each.labels) for family in text_string_to_metric_families(text) for each in family.samples}

    rules = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((DEPLOY / "grafana/sweetspot.json").read_text())["panels"]
    queries = [rule["expr"] + rule["annotations"]["summary"] for rule in rules]
    queries += [target["expr"] + target["legendFormat"] for panel in panels for target in panel["targets"]]
    queries.append(SCALING_QUERY)
    for query in queries:
        names = re.findall(r"\b(?:sweetspot|process)_\w+", query)
        assert set(names) <= labels.keys()
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used += re.findall(r"\{\{(?: \$labels\.)?(\w+)", query) + re.findall(r'(\w+)=~?"', query)
        assert set(used) <= {"instance", "job"}.union(*map(labels.get, names)), query

    served = {re.sub(r"^sweetspot_|_(bucket|sum|count)$", "", name) for name in labels if name.startswith("sweetspot_")}
    cells = " ".join(re.findall(r"^\| (`.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.M))
    assert served == set(re.findall(r"`(\w+)`", cells))


def container(path):
    *_, pods = yaml.safe_load_all((DEPLOY / path).read_text())
    (only,) = pods["spec"]["template"]["spec"]["containers"]
    return only["args"], [each["name"] for each in only["env"]]


COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["gateway"]
POD_WORDS, POD_VARIABLES = container("kubernetes/sidecar.yaml")


@pytest.mark.parametrize(
    ("path", "words", "variables"),
    [
        ("config/gateway.yaml", COMPOSE["command"], COMPOSE["environment"]),
        ("kubernetes/gateway.yaml", POD_WORDS, POD_VARIABLES),
        ("kubernetes-central/pod.yaml", POD_WORDS, set(POD_VARIABLES) - {"SWEETSPOT_LEDGER"}),
        ("kubernetes-central/gateway.yaml", *container("kubernetes-central/central.yaml")),
    ],
)
def test_each_containers_command_gives_a_gateway_that_paces_and_asks_for_keys(monkeypatch, path, words, variables):
    for name in variables:
        monkeypatch.setenv(name, "sixteen-characters")
    words = [str(DEPLOY / path) if word == "/etc/sweetspot/gateway.yaml" else word for word in words[1:]]
    flags = {name: value for name, value in serve.command.make_context("serve", words).params.items() if value}
    config, embedded = serve._configured(flags, line := serve._engine_line(flags)), serve._wants_embedded(flags)
    assert (config.host, config.port, config.models[0].pace_ms, embedded) == ("0.0.0.0", 8080, 25, False)
    assert config.accounting.needs_keys or config.accounting.shared_keys
    assert line is not None or config.models[0].upstreams[0].resolve


@pytest.mark.parametrize(
    ("needs", "loads", "wanted"),
    [
        ((4, 4), [("a", 0.5), ("b", 0.5)], 4),
        ((2, 2), [("a", 1.2), ("b", 1.2)], 3),  # sidecars whose ledger is down
        ((2, 2), [("a", 1.2), ("a", 1.2)], 2),  # two central gateways, which see the same replica
    ],
)
def test_the_autoscalers_query(tmp_path, needs, loads, wanted):
    series = []
    for number, (need, (upstream, load)) in enumerate(zip(needs, loads, strict=True)):
        labels = f'job="sweetspot",instance="{number}",model="meta-llama/Llama-3.1-8B-Instruct"'
        series.append({"series": f"sweetspot_replicas_needed{{{labels}}}", "values": f"{need}"})
        series.append({"series": f'sweetspot_load{{{labels},upstream="{upstream}"}}', "values": f"{load}"})
    check = {"expr": f"ceil({SCALING_QUERY})", "eval_time": "0m", "exp_samples": [{"labels": "{}", "value": wanted}]}
    (path := tmp_path / "test.yaml").write_text(
        yaml.dump({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]})
    )
    subprocess.run(
        [require(shutil.which("promtool"), "promtool (Debian's prometheus)"), "test", "rules", path], check=True
    )


def test_the_alerts_fire_when_they_should():
    promtool = require(shutil.which("promtool"), "promtool (Debian's prometheus)")
    subprocess.run([promtool, "test", "rules", Path(__file__).with_name("alerts.yaml")], check=True)
