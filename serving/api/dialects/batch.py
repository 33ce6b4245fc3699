"""vLLM's `/v1/chat/completions/batch`: several chats, answered together and never streamed."""

from serving.api.dialects.base import TEMPLATE_FIELDS, Dialect, chats_of
from serving.api.prompts import Json, Prompt
from serving.errors import invalid


class ChatBatch(Dialect):
    path, prompt_field, read_fields = "/chat/completions/batch", "messages", TEMPLATE_FIELDS
    smallest = {"messages": [[{"role": "user", "content": "Hi"}]], "max_tokens": 1}

    def read(self, body: Json) -> list[Prompt]:
        chats = body.get("messages")
        if not isinstance(chats, list) or not chats:
            raise invalid("messages", "a list of at least one chat")
        return chats_of(chats, body, "messages")

    def recognises(self, body: Json) -> bool:
        chats = body.get("messages")
        return isinstance(chats, list) and any(isinstance(chat, list) for chat in chats[:1])
