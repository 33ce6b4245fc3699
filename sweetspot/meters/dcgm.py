"""A DCGM exporter's energy counters. They advance only once in its collection interval."""

from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from sweetspot.http import checked_url
from sweetspot.meters.base import Meter, MeterError, scrape

_METRIC = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"  # millijoules
_BLANK = 0x7FFFFFFFFFFFFFF0  # DCGM writes values from here up for "not supported" and the like


class DcgmMeter(Meter):
    def __init__(self, argument: str) -> None:
        """`argument` is the exporter's address, then `#` and the GPUs' UUIDs if it exports more than one."""
        address, _, uuids = argument.partition("#")
        url = checked_url(address, "dcgm:http://127.0.0.1:9400")
        self._url = url if urlsplit(url).path else f"{url}/metrics"
        self._uuids = [uuid.strip() for uuid in uuids.split(",") if uuid.strip()]
        self._names: dict[str, str] = {}
        super().__init__()

    def _counters(self) -> dict[str, float]:
        exported = self._scrape()
        if not exported:
            raise MeterError(f"No meter: {self._url} exports no {_METRIC}. Add it to the exporter's counters.")
        choices = f"Name the engine's GPUs as dcgm:URL#UUID,... from: {', '.join(exported)}."
        if not self._uuids and len(exported) > 1:
            raise MeterError(f"{self._url} exports {len(exported)} GPUs. {choices}")
        if missing := [uuid for uuid in self._uuids if uuid not in exported]:
            raise MeterError(f"{self._url} gives no energy for {', '.join(missing)}. {choices}")
        return {uuid: exported[uuid] for uuid in self._uuids or exported}

    def _scrape(self) -> dict[str, float]:
        lines = "".join(f"{line}\n" for line in scrape(self._url).splitlines() if line.startswith(_METRIC))
        try:
            samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        except ValueError as error:
            raise MeterError(f"No meter: {self._url} is not in Prometheus's text format ({error}).") from None
        # A GPU stands once for each of its MIG slices or pods, always with the whole GPU's energy.
        joules = {}
        for sample in samples:
            if (uuid := sample.labels.get("UUID") or sample.labels.get("uuid")) and 0 < sample.value < _BLANK:
                joules[uuid] = sample.value / 1000
                self._names[uuid] = sample.labels.get("modelName", "")
        return joules

    def describe(self) -> dict[str, Any]:
        gpu = " + ".join(sorted({self._names[uuid] for uuid in self.devices} - {""}))
        return {"meter": "dcgm", "method": "energy counter", "gpu": gpu or None, "gpu_count": len(self.devices)}
