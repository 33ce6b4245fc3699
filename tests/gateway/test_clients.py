"""Compressed bodies, and calls from a web page."""

import gzip
import json
import random

import pytest

from serving.api.encodings import expander, zstd
from serving.config_file import validate
from serving.errors import ApiError
from sweetspot import InputError
from tests.gateway.engine import answering, usage
from tests.gateway.harness import HELLO

CHAT, BODY, PAGE = "/v1/chat/completions", json.dumps({"messages": HELLO}).encode(), "http://localhost:5173"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-api-key"}
each_encoding = pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])


@each_encoding
def test_a_compressed_body_reaches_the_engine_plain(gateway, engine, name, compress):
    for path in (CHAT, "/v1/tokenize"):
        reply = gateway.post(path, compress(BODY[:9]) + compress(BODY[9:]), {"content-encoding": name.upper()})
        assert (reply.status, engine.seen[-1].data) == (200, BODY)
        assert "content-encoding" not in engine.seen[-1].headers
    for broken in (BODY, compress(BODY)[:-3], compress(BODY)[:12] + BODY):
        assert gateway.post(CHAT, broken, {"content-encoding": name}).error["code"] == "invalid_encoding"


@each_encoding
def test_the_size_limit_holds_as_a_body_expands(site, engine, name, compress):
    gateway, headers = site.gateway(engine, settings={"max_body_bytes": 2**20}), {"content-encoding": name}
    assert gateway.post(CHAT, compress(b" " * 2**20) * 900, headers).status == 413
    assert gateway.post(CHAT, compress(BODY.ljust(2**20 + 1)), headers).status == 413
    assert gateway.post(CHAT, compress(BODY.ljust(2**20)), headers).status == 200


def test_another_encoding_is_named(gateway):
    reply = gateway.post(CHAT, BODY, {"content-encoding": "br"})
    assert (reply.status, "'br'" in reply.error["message"]) == (415, True)


def test_a_listed_page_needs_no_key_for_its_preflight_and_can_read_answers_and_errors(keyed, engine):
    gateway, key = keyed(settings={"cors_origins": [PAGE + "/"]})
    reply = gateway.request("OPTIONS", CHAT, headers=PREFLIGHT | {"origin": PAGE})
    assert (reply.status, reply.headers["access-control-allow-origin"], engine.seen) == (200, PAGE, [])
    assert "x-api-key" in reply.headers["access-control-allow-headers"]
    for headers, status in ((key, 200), ({}, 401)):
        reply = gateway.chat(headers=headers | {"origin": PAGE}, stream=True)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, PAGE)


@pytest.mark.parametrize("origins", [[], ["https://chat.example"]])
def test_no_other_page_is_allowed_whatever_the_engine_says(keyed, engine, origins):
    gateway, key = keyed(settings={"cors_origins": origins})
    engine.handler = answering({"usage": usage(1, 1)}, headers={"access-control-allow-origin": "*"})
    asking = gateway.request("OPTIONS", CHAT, headers=PREFLIGHT | {"origin": PAGE})
    replies = [asking, gateway.chat(headers=key | {"origin": PAGE})]
    assert [(r.status, r.headers.get("access-control-allow-origin")) for r in replies] == [(400, None), (200, None)]


@pytest.mark.parametrize("kind", ["text/plain;application/json", "application/x-www-form-urlencoded"])
def test_only_a_listed_page_may_send_what_a_browser_sends_unasked(site, engine, kind):
    gateway = site.gateway(engine, settings={"cors_origins": [PAGE]})
    replies = [gateway.chat(headers={"origin": page, "content-type": kind}) for page in (PAGE, "https://b.example")]
    assert ([reply.status for reply in replies], len(engine.seen)) == ([200, 403], 1)


def test_an_origin_has_a_scheme_and_no_path():
    for origin in ("chat.example", "https://chat.example/app"):
        with pytest.raises(InputError, match="scheme, host"):
            validate({"cors_origins": [origin], "models": [{"upstreams": ["http://127.0.0.1:1"]}]}, "test")


@each_encoding
def test_any_body_expands_whole_but_not_one_of_countless_empty_parts(name, compress):
    expand, chance = expander(name.encode()), random.Random(0)
    for size in (1, 2**18 - 1, 2**18, 2**19, 2**19 + 1):
        parts = [chance.randbytes(size), b" " * size, b""]
        assert b"".join(expand(b"".join(map(compress, parts)))) == b"".join(parts)
    with pytest.raises(ApiError, match="too many parts"):
        list(expand(compress(b"") * 200_000 + compress(BODY)))
