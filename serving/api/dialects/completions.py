"""`/v1/completions`."""

from serving.api.dialects.chat import Chunked
from serving.api.events import Json
from serving.errors import invalid


class Completions(Chunked):
    path, prompt_field, engine_caps = "/completions", "prompt", True

    def read(self, body: Json) -> list[str | list[int]]:
        prompt = body.get("prompt")
        if isinstance(prompt, str):
            return [prompt]
        if isinstance(prompt, list) and prompt:
            kinds = set(map(type, prompt))
            if kinds == {int}:
                return [prompt]
            if kinds == {str} or (kinds == {list} and all(set(map(type, ids)) == {int} for ids in prompt)):
                return prompt
        raise invalid("prompt", "a string, a list of token ids, or a list of either")

    def capped(self, body: Json, cap: int) -> Json:
        # On this route vLLM reads `max_tokens` alone.
        return super().capped(body, cap) | ({"max_tokens": cap} if body.get("max_tokens") is None else {})
