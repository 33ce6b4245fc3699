"""TensorRT-LLM's `/energy_metrics`, which counts all the GPUs of one server."""

import json
import math
from typing import Any

from sweetspot.http import checked_url
from sweetspot.meters.base import Meter, MeterError, scrape

_NEEDS = (
    " It needs TensorRT-LLM 1.3.0rc9 or later, started with `enable_energy_metrics: true`. With an older one, use the"
    " meter nvml or dcgm:URL."
)


class TrtllmMeter(Meter):
    def __init__(self, address: str) -> None:
        """`address` is the server's, with or without `/v1`."""
        root = checked_url(address, "trtllm:http://127.0.0.1:8000").removesuffix("/energy_metrics").removesuffix("/v1")
        self._url = f"{root}/energy_metrics"
        super().__init__()

    def _counters(self) -> dict[str, float]:
        body = scrape(self._url, _NEEDS)
        try:
            joules = float(json.loads(body)["total_energy_j"])
        except (ValueError, KeyError, TypeError):
            joules = math.nan
        # A counter that runs from the driver's start is never 0 on a working GPU.
        if not 0 < joules < math.inf:
            raise MeterError(f"No meter: {self._url} gave no total_energy_j above 0.")
        return {self._url: joules}

    def describe(self) -> dict[str, Any]:
        return {"meter": "trtllm", "method": "energy counter"}
