"""The `mask` strategy: old tool results become placeholders, and exchanges go only when that is not enough."""

from typing import Any

from serving.api.prompts import Json
from serving.policy.truncation import Message, Window
from serving.preparing.counting.counter import media_parts, text_of
from serving.preparing.strategies.turns import Turns

_NAME_CHARS = 64


class Mask(Turns):
    _placeholders: dict[int, str]

    def outline(self, fixed_tokens: int) -> list[Message]:
        outline, tools, self._placeholders = super().outline(fixed_tokens), dict[str | None, str](), {}
        for index, message in enumerate(self.chat.messages):
            if outline[index].calls:
                tools |= _tool_names(message)
            if message["role"] in ("tool", "function") and isinstance(message.get("content"), str | list):
                placeholder = self._placeholder(message, tools.get(outline[index].answers) or message.get("name"))
                saved = outline[index].tokens - self.counter.message(message | {"content": placeholder})
                if saved > 0:
                    outline[index] = outline[index]._replace(maskable_tokens=saved)
                    self._placeholders[index] = placeholder
        return outline

    def contents(self, window: Window) -> dict[int, Any]:
        masked = range(max(window.start, window.opening.stop), window.masked)
        return {index: text for index, text in self._placeholders.items() if index in masked}

    def _placeholder(self, result: Json, tool: object) -> str:
        """It depends on the result alone, so it never changes once it is in the prefix cache."""
        files = len(media_parts([result]))
        size = f"{self.counter.text(text_of(result))} tokens" + f" and {files} image{'s' * (files > 1)}" * bool(files)
        return f"[Old output of {str(tool or 'a tool')[:_NAME_CHARS]} removed to save space: {size}]"


def _tool_names(message: Json) -> dict[str | None, str]:
    calls = [call for call in message.get("tool_calls") or () if isinstance(call, dict)]
    return {str(c.get("id")): c["function"].get("name") for c in calls if isinstance(c.get("function"), dict)}
