"""The config file."""

import json
import re
from pathlib import Path

import pytest

from serving.config_file import load_config
from sweetspot import InputError

MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
MODEL = "models:\n- name: a\n  upstreams: [http://127.0.0.1:8000]\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "gateway.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "gateway.yaml")

    return from_text


def test_the_defaults_are_loopback_and_no_limits(load):
    config = load(MODEL)
    assert config.host == "127.0.0.1"
    assert config.models[0].upstreams[0].url == "http://127.0.0.1:8000/v1"
    assert not config.models[0].truncation.limits.any


def test_the_manuals_example_loads(load):
    assert len(load(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1]).models) == 2


def test_json_and_windows_files_read_the_same(load):
    fields = {"models": [{"name": "a", "upstreams": ["http://127.0.0.1:8000/v1/"]}]}
    for indent in (None, 2, "\t"):
        assert load(json.dumps(fields, indent=indent)) == load(MODEL)
    for encoding in ("utf-8-sig", "utf-16"):
        assert load(MODEL.replace("\n", "\r\n"), encoding) == load(MODEL)


def test_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "own.json").touch()
    config = load(MODEL + "  profile: own.json\n  tokenizer: org/model\naccounting: {ledger: usage.db}")
    assert (config.models[0].profile, config.models[0].tokenizer) == (str(tmp_path / "own.json"), "org/model")
    assert config.accounting.ledger == str(tmp_path / "usage.db")
    assert load(MODEL + "tls: {certfile: own.pem}").tls.certfile == str(tmp_path / "own.pem")


@pytest.mark.parametrize("value", ["73117311", "[73117311]"])
def test_a_shared_key_is_not_shown(load, value):
    with pytest.raises(InputError, match="shared_keys") as raised:
        load(MODEL + f"accounting: {{shared_keys: {value}}}")
    assert "73117311" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "must hold a mapping"),
        ("port: 1", "models is missing"),
        ("models: [", "line 1: not valid YAML"),
        ("version: 2\n" + MODEL, "has version 2"),
        (
            MODEL + "  truncation: {max_joule: 5}",
            "models[0].truncation.max_joule is not a setting. Did you mean max_joules?",
        ),
        (
            MODEL + "  truncation: {max_joules: -5}",
            "models[0].truncation.max_joules is -5: it should be greater than 0",
        ),
        (MODEL + "  truncation: {max_input_tokens: yes}", "max_input_tokens is True: it must be a number"),
        (MODEL + "  name: b", "line 4: not valid YAML: name is given twice"),
        (MODEL + MODEL.removeprefix("models:\n"), "two models are named 'a'"),
        (MODEL + "- upstreams: [{url: 'http://127.0.0.1:8000', meter: nvml}]", "described in two ways"),
        ("models: [{upstreams: http://a}]", "it must be a list"),
        ("models: [{upstreams: ['http://a:port']}]", "models[0].upstreams[0].url"),
        ("models: [{upstreams: ['http://me:hunter2@a']}]", "keep credentials out of the URL"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        load(text)
    assert "gateway.yaml" in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_variables_are_expanded_as_text_and_must_be_set(tmp_path, monkeypatch):
    path = tmp_path / "gateway.yaml"
    path.write_text(
        'port: ${PORT:-81}\naccounting: {ledger: "${LEDGER_URL}"}\n'
        'models: [{name: "$${a}$b", upstreams: ["http://${ENGINE}:1"]}]'
    )
    monkeypatch.delenv("PORT", raising=False)
    monkeypatch.setenv("ENGINE", "gpu")
    monkeypatch.setenv("LEDGER_URL", url := 'postgresql://a:${b}"}\nport: 1@c/d')
    config = load_config(path)
    assert (config.port, config.accounting.ledger, config.models[0].name) == (81, url, "${a}$b")
    assert config.models[0].upstreams[0].label == "gpu:1"
    monkeypatch.setenv("LEDGER_URL", "")
    with pytest.raises(InputError, match=r"LEDGER_URL\}, which is not set"):
        load_config(path)


@pytest.mark.parametrize("name", ["${LEDGER_URL}", "$(LEDGER_URL)", "$LEDGER_URL"])
def test_a_variable_that_nothing_expanded_makes_no_ledger(site, engine, tmp_path, name):
    with pytest.raises(InputError, match="not expanded"):
        site.gateway(engine, settings={"accounting": {"ledger": str(tmp_path / name)}})
    assert list(tmp_path.iterdir()) == []


def test_keys_can_be_required_before_there_is_one(site, engine, ledger, caplog):
    caplog.set_level("INFO", "sweetspot")
    with pytest.raises(InputError, match="needs a ledger"):
        site.gateway(engine, settings={"accounting": {"require_keys": True}})
    gateway = site.gateway(engine, settings={"accounting": {"ledger": ledger, "require_keys": True}})
    assert (gateway.chat().status, gateway.get("/metrics").status) == (401, 401)
    assert f"{ledger} has 0 valid keys" in caplog.text
