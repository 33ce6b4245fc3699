"""Seeded conversations, and what makes one valid."""

import json
import random

_VOCABULARY = (
    "energy meter cache token batch model server answer river garden window market winter engine signal paper "
    "travel music doctor island bridge morning number simple quiet bright heavy early open close carry follow"
)
WORDS = _VOCABULARY.split()
SYSTEM = {"role": "system", "content": "You are a careful assistant."}
WITH_CALLS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
"""SmolLM2's template, but with tool calls."""


def words(count, seed):
    rng = random.Random(seed)
    return " ".join(rng.choices(WORDS, k=count))


def user(count, seed):
    return {"role": "user", "content": f"Question {seed}: {words(count, f'u{seed}')}"}


def assistant(count, seed):
    return {"role": "assistant", "content": f"Answer {seed}: {words(count, f'a{seed}')}"}


def tool_exchange(count, seed, calls=1):
    ids = [f"call_{seed}_{n}" for n in range(calls)]
    arguments = json.dumps({"query": words(count // 4, seed)})
    made = [{"id": i, "type": "function", "function": {"name": "search", "arguments": arguments}} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": words(count, i)} for i in ids]
    return [{"role": "assistant", "content": None, "tool_calls": made}, *results]


def conversation(turns, turn_tokens=400):
    """The request for turn number `turns` of one long chat."""
    half = turn_tokens // 2 - 10
    history = [message for n in range(turns - 1) for message in (user(half, n), assistant(half, n))]
    return [SYSTEM, *history, user(half, turns - 1)]


def assert_valid_cut(before, after):
    remaining = iter(before)
    assert all(message in remaining for message in after), "messages were changed or reordered"
    pinned = ("system", "developer")
    assert [m for m in after if m["role"] in pinned] == [m for m in before if m["role"] in pinned]
    assert [m for m in before if m["role"] == "user"][-1] in after
    assert after[-1] == before[-1]
    assert next(m["role"] for m in after if m["role"] not in pinned) == "user"
    calls = {call["id"] for m in after for call in m.get("tool_calls", [])}
    assert calls == {m["tool_call_id"] for m in after if m["role"] == "tool"}


def text(words):
    return {"type": "text", "text": words}


def step(number, size, *more):
    """An agent's call in Anthropic's API, and the message that holds its result."""
    call = {"type": "tool_use", "id": f"t{number}", "name": "look", "input": {"n": number}}
    result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": [text(words(size, number))]}
    thought = {"type": "thinking", "thinking": "Look.", "signature": "s" * 300}
    return [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result, *more]}]


TASK = {"role": "user", "content": "TASK: rename the billing module."}
GO_ON = {"role": "user", "content": "Go on."}
ROUTES = ("/chat/completions", "/responses", "/messages")


def exchange(route, number, result):
    """One call and its result, as that route states them."""
    name, arguments = f"call{number}x", {"path": f"src/file{number}.py"}
    if route == "/responses":
        call = {"type": "function_call", "call_id": name, "name": "read", "arguments": json.dumps(arguments)}
        return [call, {"type": "function_call_output", "call_id": name, "output": result}]
    if route == "/messages":
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "read", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]},
        ]
    call = {"id": name, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": name, "content": result}]


def agent(steps, route=ROUTES[0], tokens=(200, 900), then=()):
    """The body of an agent's request after that many exchanges."""
    results = [f"RESULT{n}x {words(random.Random(n).randint(*tokens), n)}" for n in range(steps)]
    messages = [TASK, *(message for n, result in enumerate(results) for message in exchange(route, n, result)), *then]
    if route == "/responses":
        return {"instructions": SYSTEM["content"], "input": messages, "max_output_tokens": 256}
    if route == "/messages":
        return {"system": SYSTEM["content"], "messages": messages, "max_tokens": 256}
    return {"messages": [SYSTEM, *messages], "max_tokens": 256}
