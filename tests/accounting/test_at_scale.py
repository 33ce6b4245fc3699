"""What a company's gateway meets: a connection pooler, thousands of keys, and a network."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.accounting.ledger_client import MANY_KEYS
from serving.cli.serve import _configured
from serving.ledger import keys
from sweetspot import InputError
from tests.accounting.books import add_key, balance, totals
from tests.accounting.programs import pgbouncer
from tests.accounting.rig import eventually, model


def test_budgets_hold_behind_pgbouncer_in_transaction_mode(cluster, engines, gateways):
    with pgbouncer(cluster) as port:
        ledger = cluster.new_database().replace(str(cluster.port), str(port))
        key, engine = add_key(ledger, joules=1e9, team="search"), engines()
        both = [gateways(model(engine, metered=True), ledger=ledger, ledger_timeout_s=30) for _ in range(2)]
        with ThreadPoolExecutor(10) as pool:
            assert set(pool.map(lambda gateway: gateway.ask(key)[0], both * 150)) == {200}
        assert both[0].call("/v1/energy/usage", key=key)[2]["requests"] == 300
        for gateway in both:
            gateway.stop()
        assert balance(ledger)["spent_joules"] == pytest.approx(totals(ledger)["energy_joules"])
        with psycopg.connect(ledger) as other_client:
            assert other_client.execute("SHOW lock_timeout").fetchone() == ("0",)


def test_everyones_figures_come_from_processes_that_end_with_the_gateway(ledger, database, engines, gateways):
    admin, name = add_key(ledger, "root", admin=True), 'a "b" \\n {c}'
    secrets = [
        keys.add_key(database, f"{name} {n}", budget_joules=1e6, budget_period="total", team=name)
        for n in range(MANY_KEYS)
    ]
    gateway = gateways(model(engines()), ledger=ledger, ledger_timeout_s=60)
    joules = gateway.ask(secrets[0])[2]["energy"]["energy_joules"]
    assert len(gateway.call("/v1/energy/usage", key=admin)[2]["keys"]) == MANY_KEYS + 1
    assert gateway.call("/v1/energy/usage?since=never", key=admin)[0] == 400
    assert len(eventually(lambda: gateway.call("/v1/energy/overview", key=admin)[2].get("budgets"))) == MANY_KEYS
    families = text_string_to_metric_families(gateway.call("/metrics", key=admin)[2])
    own = {each.name: each.value for f in families for each in f.samples if each.labels.get("key") == f"{name} 0"}
    assert own["sweetspot_budget_spent_joules"] == own["sweetspot_estimated_joules_total"] == joules
    workers = psutil.Process(gateway.process.pid).children()
    gateway.process.kill()
    assert workers
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers))


def test_a_ledger_with_no_key_does_not_open_the_gateway_to_a_network_by_itself(tmp_path):
    def starts(host="0.0.0.0", **flags):
        flags |= {"upstream": ["http://127.0.0.1:9/v1"], "host": host, "ledger": str(tmp_path / "ledger.db")}
        return _configured(flags, None)

    with pytest.raises(InputError, match="--allow-anonymous"):
        starts()
    assert starts("127.0.0.1") and starts("::1") and starts(allow_anonymous=True) and starts(require_keys=True)
    assert not list(tmp_path.iterdir())
    add_key(str(tmp_path / "ledger.db"))
    assert starts()
