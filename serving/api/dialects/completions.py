"""`/v1/completions`."""

from serving.api.dialects.base import bare_prompts
from serving.api.dialects.chat import Chunked
from serving.api.prompts import Json, Prompt, Shared


class Completions(Chunked):
    path, prompt_field, read_fields, engine_caps = "/completions", "prompt", ("suffix",), True
    smallest = {"prompt": "Hi", "max_tokens": 1}

    def read(self, body: Json) -> list[Prompt]:
        prompts = bare_prompts(body.get("prompt"), "prompt")
        if not body.get("suffix"):
            return prompts
        suffix = Shared({"suffix": body["suffix"]})
        return [(prompt, suffix) for prompt in prompts]

    def thinking_bounded(self, body: Json, tokens: int, *, offer: bool) -> Json:
        """A bare prompt's text is not taken apart, so only its client knows whether it holds any thinking."""
        return super().thinking_bounded(body, tokens, offer=False)

    def capped(self, body: Json, cap: int) -> Json:
        # On this route vLLM reads `max_tokens` alone.
        return super().capped(body, cap) | ({"max_tokens": cap} if body.get("max_tokens") is None else {})
