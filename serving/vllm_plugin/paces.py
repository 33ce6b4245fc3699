"""Where a request's pace comes from."""

import logging
import os
from collections.abc import Mapping

from sweetspot.errors import InputError
from sweetspot.pacing import checked_pace_ms

SERVER_VARIABLE = "SWEETSPOT_PACE_MS"
REQUEST_FIELD = "sweetspot_pace_ms"
log = logging.getLogger("vllm.sweetspot")  # vLLM shows only the loggers under its own


def server_pace_ms() -> float:
    return checked_pace_ms(os.environ.get(SERVER_VARIABLE) or 0, SERVER_VARIABLE)


class Paces:
    def __init__(self) -> None:
        self.server_ms, self._warned = server_pace_ms(), False

    def of_request_s(self, extra_args: Mapping[str, object] | None) -> float:
        """An error here would stop the engine, so a bad pace counts as none."""
        try:
            return checked_pace_ms((extra_args or {}).get(REQUEST_FIELD, self.server_ms), REQUEST_FIELD) / 1000
        except InputError as error:
            if not self._warned:
                self._warned = True
                log.warning("%s Such requests get the server's pace, and this is not logged again.", error)
            return self.server_ms / 1000
