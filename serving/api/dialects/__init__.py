"""The priced routes, one file each."""

from serving.api.dialects.base import Chat, Dialect
from serving.api.dialects.chat import ChatCompletions
from serving.api.dialects.completions import Completions
from serving.api.dialects.responses import Responses
from serving.api.events import Json

__all__ = ["CHAT", "DIALECTS", "Chat", "Dialect", "Json"]

CHAT = ChatCompletions()
DIALECTS = {dialect.path: dialect for dialect in (CHAT, Responses(), Completions())}
