"""The config, the replicas and the engines change under a running gateway."""

import gc
import json
import shutil
import signal
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.config import UpstreamConfig
from serving.counting.tokenizer import Tokenizer
from serving.upstreams.replica import Replica
from sweetspot import InputError
from tests.gateway.chats import conversation
from tests.gateway.engine import MODEL
from tests.gateway.harness import gateway_process, until


def upstreams(gateway):
    return list(gateway.get("/health").json["upstreams"])


def test_sighup_reloads_the_file_and_a_bad_one_changes_nothing(engine, tmp_path):
    path, log = tmp_path / "gateway.yaml", tmp_path / "log"
    path.write_text(f"models: [{{name: a, upstreams: ['{engine.url}']}}]")
    with gateway_process(log, "--config", path, "--log-format", "json") as gateway:
        for text, said in (
            (path.read_text().replace("name: a", "name: b") + "\naccounting: {fsync: true}", "Reloaded"),
            (path.read_text() + "\nmax_in_fligt: 3", "Did you mean max_in_flight"),
        ):
            path.write_text(text)
            gateway.process.send_signal(signal.SIGHUP)
            until(lambda: said in log.read_text())  # noqa: B023
            assert [gateway.chat(model=name).status for name in "ab"] == [404, 200]
        assert b"sweetspot_config_reload_ok 0" in gateway.get("/metrics").data
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert any(line["level"] == "warning" and "accounting.fsync needs a restart" in line["message"] for line in lines)


@pytest.mark.parametrize("change", [{}, {"scheduling": {"max_batch": 3}}, {"name": "other"}], ids=str)
def test_a_removed_replica_drains_and_held_requests_are_not_lost(site, change):
    old, new = site.engine(), site.engine()
    gateway, old.gather = site.gateway(old), 99
    held = gateway.open_chat(headers={"x-sweetspot-deadline-s": "0.7"}, max_tokens=5000)
    until(lambda: gateway.get("/health").json["held"])
    running = gateway.open_chat(stream=True, max_tokens=1)
    until(lambda: old.seen)
    gateway.reload(new, truncation={"max_input_tokens": 200}, **change)
    assert upstreams(gateway) == [f"127.0.0.1:{new.port}"]
    assert "truncation" in gateway.chat(conversation(9, 60), model="other").energy and new.seen
    old.gather = 1
    assert running.getresponse().read().endswith(b"[DONE]\n\n") and held.getresponse().status == 200
    until(
        lambda: (
            str(old.port)
            not in "".join(line for line in gateway.get("/metrics").data.decode().split() if "upstream=" in line)
        )
    )


def test_a_reload_keeps_the_tokenizers_in_use_and_frees_the_others(site, engine, monkeypatch):
    counts = {}

    def load(source):
        assert source not in counts
        counts[source] = weakref.ref(count := lambda text: len(text))
        return Tokenizer(count, exact=True)

    monkeypatch.setattr("serving.gateway.load_tokenizer", load)
    gateway = site.gateway(engine, tokenizer="first")
    gateway.reload(engine, tokenizer="first", name="renamed")
    assert gateway.chat(model="renamed").status == 200
    gateway.reload(engine, tokenizer="second")
    until(lambda: (gc.collect(), counts["first"]())[1] is None)
    assert counts["second"]() is not None


@pytest.mark.parametrize("mistake", ["chat template", "video.model", "api_key_env"])
def test_a_start_with_a_wrong_model_makes_no_ledger(site, engine, tokenizer_folder, tmp_path, mistake):
    shutil.copy(f"{tokenizer_folder}/tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    model = {
        "chat template": {"tokenizer": str(tmp_path)},
        "video.model": {"video": {"model": str(tmp_path)}},
        "api_key_env": {"upstreams": [{"url": engine.url, "api_key_env": "NOT_SET_ANYWHERE"}]},
    }[mistake]
    settings = {"wait_for_engines": False, "accounting": {"ledger": str(tmp_path / "new.db")}}
    with pytest.raises(InputError, match=mistake):
        site.gateway(engine, settings=settings, **model)
    assert not (tmp_path / "new.db").exists()


def test_no_request_is_dropped_by_reloads_under_load(site, ledger):
    engines, settings = [site.engine() for _ in range(3)], {"accounting": {"ledger": ledger}}
    gateway = site.gateway(*engines, settings=settings)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(gateway.chat, stream=n % 2 == 0) for n in range(300)]
        for n in range(1000):
            listed = [{"url": each.url, "read_timeout_s": 60 + n % 2} for each in engines[n % 3 : n % 3 + 2]]
            gateway.reload(upstreams=listed, settings=settings)
            if replies[-1].done():
                break
    assert n > 3 and all(reply.result().energy["energy_joules"] > 0 for reply in replies)


@pytest.mark.parametrize(
    "wrong", [{"meter": "wattmeter"}, {"api_key_env": "NO_SUCH_VARIABLE"}, {"resolve": True, "meter": "nvml"}], ids=str
)
def test_a_config_that_cannot_be_set_up_changes_nothing(site, gateway, engine, caplog, wrong):
    before = upstreams(gateway)
    for _ in range(2):
        gateway.reload(upstreams=[{"url": site.engine().url, **wrong}])
    assert (caplog.text.count("the old one still runs"), upstreams(gateway), gateway.chat().status) == (2, before, 200)


def test_it_can_start_before_its_engine(site, engine):
    site.engines.run(engine.stop())
    gateway = site.gateway(engine, settings={"wait_for_engines": False})
    assert [gateway.get("/health/live").status, gateway.get("/health").status, gateway.chat().status] == [200, 503, 503]
    site.engines.run(engine.start())
    until(lambda: gateway.get("/health").status == 200)
    assert gateway.chat().status == 200 and f'model="{MODEL}",outcome="ok"' in gateway.get("/metrics").data.decode()


def test_an_upstream_model_that_an_engine_does_not_list_is_reported_and_goes_elsewhere(site, caplog):
    without, holder = site.engine(), site.engine()
    holder.models["data"][0]["id"] = "tuned"
    gateway = site.gateway(without, holder, upstream_model="tuned")
    assert [each.get("unlisted_models") for each in gateway.get("/health").json["upstreams"].values()] == [
        ["tuned"],
        None,
    ]
    assert (gateway.chat().status, without.seen, caplog.text.count("does not list the upstream_model")) == (200, [], 1)


def test_a_name_is_resolved_to_its_replicas_and_followed(site, monkeypatch, caplog):
    first, addresses, real = site.engine(), ["127.0.0.1"], socket.getaddrinfo
    second = site.engine(lambda: type(first)("127.0.0.2", first.port))

    def look_up(host, *arguments, **options):
        if host == "engines.test" and not addresses:
            raise socket.gaierror
        return [
            each
            for name in (addresses if host == "engines.test" else [host])
            for each in real(name, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("serving.gateway._LOOK_UP_S", 0.1)
    gateway = site.gateway(upstreams=[{"url": f"http://engines.test:{first.port}", "resolve": True, "name": "pool"}])
    addresses.append("127.0.0.2")
    until(lambda: upstreams(gateway) == ["pool@127.0.0.1", "pool@127.0.0.2"])
    first.delay_s = second.delay_s = 0.3
    with ThreadPoolExecutor() as pool:
        assert [
            reply.energy["concurrency"] for reply in pool.map(lambda n: gateway.chat(prompt_cache_key=n), "ab")
        ] == [1, 1]
    del addresses[0]
    until(lambda: upstreams(gateway) == ["pool@127.0.0.2"])
    addresses.clear()
    until(lambda: "Cannot look up" in caplog.text)
    assert gateway.chat().status == 200


def test_a_replica_that_a_reload_has_closed_has_no_counts(site, engine):
    async def counts():
        replica = Replica(UpstreamConfig(url=engine.url))
        await replica.close()
        return await replica.counts()

    assert site.engines.run(counts()) is None
