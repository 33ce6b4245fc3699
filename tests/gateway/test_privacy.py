"""One key cannot reach another's stored responses, and only an admin key administers an engine."""

import pytest

from serving.ledger.budgets import Budget
from tests.gateway.engine import answering, named, streaming
from tests.gateway.harness import HELLO


def calls(gateway, name, key):
    """The statuses of all that can be done to a stored response."""
    path, more = f"/v1/responses/{name}", {"input": "a", "previous_response_id": name}
    replies = [
        gateway.get(path, key),
        gateway.get(f"{path}/input_items", key),
        gateway.post(f"{path}/cancel", b"", key),
    ]
    replies += [gateway.post(route, more, key) for route in ("/v1/responses", "/v1/responses/input_tokens")]
    return {reply.status for reply in [*replies, gateway.request("DELETE", path, headers=key)]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_its_owners_on_every_gateway_and_stays_on_its_replica(site, ledger, new_key, stream):
    alice, bob, admin = new_key("alice", budget=Budget(1e6)), new_key("bob"), new_key("ops", admin=True)
    engines, settings = [site.engine(), site.engine()], {"accounting": {"ledger": ledger}}
    first, second = site.gateway(*engines, settings=settings), site.gateway(*engines[::-1], settings=settings)
    reply = first.post("/v1/responses", {"input": "a", "stream": stream}, alice)
    name = (reply.events[0]["response"] if stream else reply.json)["id"]
    for gateway in (first, second):
        assert calls(gateway, name, bob) == calls(gateway, name, admin) == calls(gateway, "resp_0", bob) == {404}
    assert [len(engine.seen) for engine in engines] == [1, 0]
    first.stop()
    assert calls(second, name, alice) == calls(site.gateway(*engines[::-1], settings=settings), name, alice) == {200}
    assert [len(engine.seen) for engine in engines] == [13, 0]


def test_a_response_can_be_cancelled_elsewhere_as_soon_as_its_id_is_known(site, engine, keyed, ledger):
    gateway, key = keyed()
    other = site.gateway(engine, settings={"accounting": {"ledger": ledger}})
    engine.handler = streaming(*named({"type": "response.created", "response": {"id": "resp_9"}}), then="hang")
    connection = gateway.open("POST", "/v1/responses", {"input": "a", "stream": True}, key)
    response = connection.getresponse()
    response.readline()
    engine.handler = engine.generate
    assert other.post("/v1/responses/resp_9/cancel", b"", key).status == 200
    connection.close()


def test_a_chosen_id_cannot_take_anothers_response(keyed, new_key, engine):
    bob = new_key("bob")
    gateway, alice = keyed()
    body = {"input": "a", "request_id": "resp_mine"}
    assert [gateway.post("/v1/responses", body, key).status for key in (alice, bob, alice)] == [200, 400, 200]
    engine.handler = answering({}, 400)
    gateway.post("/v1/responses", body | {"request_id": "resp_from_before"}, bob)
    assert calls(gateway, "resp_mine", bob) == calls(gateway, "resp_from_before", bob) == {404}


def test_a_stored_history_counts_towards_the_limit(keyed):
    gateway, key = keyed()
    more = {"input": "Hello", "previous_response_id": gateway.post("/v1/responses", {"input": "a"}, key).json["id"]}
    assert gateway.post("/v1/energy/quote", more, key).json["input_tokens"] == 512 + 8 + 31
    assert gateway.post("/v1/responses", more, key | {"x-sweetspot-max-input-tokens": "500"}).status == 400


def test_a_budget_refuses_a_history_of_unknown_length(keyed):
    gateway, key = keyed(budget=Budget(1e6), admin=True)
    reply = gateway.post("/v1/responses", {"input": "a", "previous_response_id": "resp_from_before"}, key)
    assert (reply.status, reply.error["code"]) == (403, "not_priced")


def test_without_a_ledger_calls_still_go_to_the_replica_that_holds_the_response(site):
    engines = [site.engine(), site.engine()]
    gateway = site.gateway(*engines)
    engines[0].gather = 2  # keeps the first busy, so that the response is made on the second
    waiting = gateway.open_chat()
    while not engines[0].seen:
        gateway.get("/health")
    name = gateway.post("/v1/responses", {"input": "a"}).json["id"]
    waiting.close()
    assert (calls(gateway, name, {}), [len(engine.seen) for engine in engines]) == ({200}, [1, 7])


def test_routes_that_administer_an_engine_or_share_its_files_need_an_admin_key(keyed, new_key, engine):
    spent, admin = new_key("spent", budget=Budget(0)), new_key("ops", admin=True)
    gateway, plain = keyed()
    engine.handler = answering({})
    posts = ["load_lora_adapter", "unload_lora_adapter/", "fault_tolerance/apply", "sleep", "messages/batches"]
    routes = [("POST", path) for path in posts] + [("DELETE", "models/a"), ("PUT", "other"), ("GET", "files")]
    for method, path in routes:
        for key in (plain, spent):
            reply = gateway.request(method, f"/v1/{path}", {}, key)
            assert (reply.status, reply.error["code"]) == (403, "admin_key_required")
    assert gateway.post("/v1/responses", {"input": "a", "conversation": "c"}, plain).status == 403
    assert not engine.seen
    assert {gateway.request(method, f"/v1/{path}", {}, admin).status for method, path in routes} == {200}
    assert gateway.post("/v1/chat/completions/render", {"messages": HELLO}, plain).status == 200


def test_stored_chats_and_videos_cannot_be_read_by_any_key(keyed):
    gateway, key = keyed()
    assert {gateway.get(path, key).status for path in ("/v1/chat/completions/c1", "/v1/videos")} == {403}
