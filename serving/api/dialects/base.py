"""What every dialect must say: where its prompt and its cap are, and how its answers and errors look."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeGuard

from serving.api.events import EventStream, Json, generated_texts
from serving.errors import ApiError, invalid
from serving.policy.limits import UNBOUNDED
from serving.policy.pricing import Usage

_MOST_CHOICES = 10_000


class Chat(NamedTuple):
    """A prompt as chat messages, whatever its route."""

    messages: list[Json]
    options: Json
    """Variables for the chat template."""


class Dialect(ABC):
    """The defaults are what OpenAI's routes have in common."""

    path: str
    """It follows `/v1`."""
    prompt_field: str
    stream_kind: type[EventStream]
    cap_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens", "n_predict")
    """The first is set when the client gave none. The last is llama-server's own, and overrides the others there."""
    engine_caps = False
    """Whether an engine may have a low cap of its own for a request that names none."""
    takes_video = False

    @abstractmethod
    def read(self, body: Json) -> Chat | list[str | list[int]]:
        """The chat, or the bare prompts. Raises `ApiError` if the body is malformed."""

    def write(self, body: Json, kept: list[int], shortened: dict[int, Any]) -> Json:
        """The fields to change so as to keep only these messages of a chat, some with new content."""
        messages = body["messages"]
        return {"messages": [{**messages[i], "content": shortened[i]} if i in shortened else messages[i] for i in kept]}

    def authorization(self, headers: dict[bytes, bytes]) -> str:
        return headers.get(b"authorization", b"").decode("latin-1")

    def error(self, error: ApiError) -> Json:
        return error.body()

    def unpriced(self, body: Json) -> str | None:
        """Why the gateway will never see what this request cost, if it will not."""
        return None

    def continues(self, body: Json) -> bool:
        """Whether the engine holds a part of the prompt."""
        return False

    def stream(self, body: Json, sequences: int) -> tuple[EventStream, Json]:
        """What follows a streamed answer, and the fields to change so that it states its usage."""
        return self.stream_kind(), {}

    def usage(self, usage: Any) -> Usage | None:
        """An engine's usage object; None if it gives no believable counts."""
        if not isinstance(usage, dict):
            return None
        input_tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
        output_tokens = usage.get("completion_tokens", usage.get("output_tokens"))
        if not (is_count(input_tokens) and is_count(output_tokens)):
            return None
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        return Usage(input_tokens, output_tokens, min(cached, input_tokens) if is_count(cached) else None)

    def written(self, answer: Json) -> str:
        """What the model wrote, in an answer that was not streamed."""
        return "".join(generated_texts(answer.get("choices") or answer.get("output")))

    def choices(self, body: Json) -> int:
        """How many answers the engine writes for each prompt."""
        most = 1
        for name in ("n", "best_of", "n_cmpl"):
            if body.get(name) is not None:
                if not 1 <= _whole(body, name) <= _MOST_CHOICES:
                    raise invalid(name, f"from 1 to {_MOST_CHOICES:,}")
                most = max(most, int(body[name]))
        return most

    def output_cap(self, body: Json) -> int | None:
        """Engines differ on which field wins, so the largest counts. To llama-server a negative one means no cap."""
        caps = [_whole(body, name) for name in self.cap_fields if body.get(name) is not None]
        return min(max(caps), UNBOUNDED) if caps and min(caps) >= 0 else None

    def capped(self, body: Json, cap: int) -> Json:
        """The fields to change so that no engine writes more than `cap` tokens."""
        given = [name for name in self.cap_fields if body.get(name) is not None]
        changes = {name: cap for name in given if not 0 <= body[name] <= cap}
        if not set(given) - {"n_predict"}:
            changes[self.cap_fields[0]] = cap
        if isinstance(body.get("min_tokens"), int) and body["min_tokens"] > cap:
            changes["min_tokens"] = cap
        return changes


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value <= UNBOUNDED


def _whole(body: Json, name: str) -> int:
    value = body[name]
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise invalid(name, "a whole number")


def template_options(body: Json) -> Json:
    extra = body.get("chat_template_kwargs")
    options: Json = {"tools": None, **extra} if isinstance(extra, dict) else {"tools": None}
    for name in ("tools", "documents", "add_generation_prompt", "reasoning_effort"):
        if body.get(name) not in (None, []):
            options[name] = body[name]
    if body.get("functions") and isinstance(body["functions"], list) and not options["tools"]:
        options["tools"] = [as_chat_tool(function) for function in body["functions"]]
    return options


def as_chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "name" not in tool:
        return tool
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}
