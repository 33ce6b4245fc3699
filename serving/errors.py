"""The errors that the gateway itself answers with."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

log = logging.getLogger("sweetspot.gateway")

Outcome = Literal["ok", "error", "disconnect", "timeout"]


@dataclass(eq=False)
class ApiError(Exception):
    """Ends a request. The message goes to the client, so it says what to change."""

    status: int
    code: str
    message: str
    _: KW_ONLY
    kind: str | None = None
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    outcome: Outcome = "error"

    def body(self) -> dict[str, Any]:
        """The error's body in OpenAI's shape. A dialect may have another."""
        kind = self.kind or ("invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@dataclass(eq=False, kw_only=True)
class Overflow(ApiError):
    """A prompt that would fit if it were shorter. Agents compact their history if told so in their API's own words."""

    tokens: int
    most_tokens: int

    def body(self) -> dict[str, Any]:
        known = f"This model's maximum context length is {self.most_tokens} tokens. "
        known += f"However, your messages resulted in {self.tokens} tokens. "
        return {"error": super().body()["error"] | {"message": known + self.message}}


def invalid(param: str, expected: str) -> ApiError:
    """A field or header of the wrong kind."""
    return ApiError(400, "invalid_value", f"'{param}' must be {expected}.", param=param)


def busy(code: str, message: str, wait_s: int = 1) -> ApiError:
    """A refusal that passes with time."""
    return ApiError(429, code, message, kind="rate_limit_error", headers={"retry-after": str(wait_s)})
