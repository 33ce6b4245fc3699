"""NVML: the GPU's own energy counter, or its power integrated where there is no counter."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pynvml

from sweetspot.meters.base import Meter, MeterError

_SAMPLE_PERIOD_S = 0.02
_OTHER_METERS = "On another machine's GPU, use the meter trtllm:URL or dcgm:URL."


class NvmlMeter(Meter):
    def __init__(self, argument: str) -> None:
        """Count the GPUs that `argument` lists, or else those in CUDA_VISIBLE_DEVICES, or else the only one."""
        with ExitStack() as stack:
            try:
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                self._handles = _choose(argument)
                self._integrals = {uuid: _PowerIntegral(gpu) for uuid, gpu in self._handles.items() if not _counts(gpu)}
            except pynvml.NVMLError as error:
                raise MeterError(f"No meter: NVML is not available here ({error}). {_OTHER_METERS}") from None
            for integral in self._integrals.values():
                stack.callback(integral.stop)
            super().__init__()
            self._held = stack.pop_all()

    def _counters(self) -> dict[str, float]:
        try:
            return {
                uuid: self._integrals[uuid].joules()
                if uuid in self._integrals
                else pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
                for uuid, handle in self._handles.items()
            }
        except pynvml.NVMLError as error:
            raise MeterError(f"NVML gave no reading ({error}).") from None

    def describe(self) -> dict[str, Any]:
        limits = self._each(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return {
            "meter": "nvml",
            "method": "integrated power" if self._integrals else "energy counter",
            "gpu": " + ".join(sorted(set(self._each(pynvml.nvmlDeviceGetName) or []))) or None,
            "gpu_count": len(self._handles),
            "power_limit_watts": None if limits is None else sum(limits) / 1000,
            "driver": pynvml.nvmlSystemGetDriverVersion(),
        }

    def processes(self) -> frozenset[int] | None:
        lists = self._each(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return None if lists is None else frozenset(process.pid for each in lists for process in each)

    def utilization(self) -> float | None:
        rates = self._each(pynvml.nvmlDeviceGetUtilizationRates)
        return None if rates is None else float(max(rate.gpu for rate in rates)) / 100

    def close(self) -> None:
        self._held.close()

    def _each(self, query: Callable[[Any], Any]) -> list[Any] | None:
        try:
            return [query(handle) for handle in self._handles.values()]
        except pynvml.NVMLError:
            return None


class _PowerIntegral:
    """A counter made from power samples by the trapezoid rule."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._at_s, self._watts = time.monotonic(), pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
        self._joules = 0.0
        self._error: Exception | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="nvml-power", daemon=True)
        self._thread.start()

    def joules(self) -> float:
        error, self._error = self._error, None
        if error:
            raise error
        return self._joules

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._stopping.wait(_SAMPLE_PERIOD_S):
            now = time.monotonic()
            try:
                watts = pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000
            except pynvml.NVMLError as error:
                self._error, self._at_s = error, now
                continue
            self._joules += (watts + self._watts) / 2 * (now - self._at_s)
            self._at_s, self._watts = now, watts


def _counts(handle: Any) -> bool:
    try:
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return False
        raise
    return True


def _choose(argument: str) -> dict[str, Any]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    present = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
    if not present:
        raise MeterError(f"No meter: NVML sees no GPU. {_OTHER_METERS}")
    choices = f"Name the engine's GPUs as nvml:UUID,... from: {', '.join(present)}."
    # NVML does not heed CUDA_VISIBLE_DEVICES by itself.
    names = [name.strip() for name in (argument or os.environ.get("CUDA_VISIBLE_DEVICES", "")).split(",") if name]
    if not names and len(present) > 1:
        raise MeterError(f"This machine has {len(present)} GPUs. {choices}")
    # CUDA numbers the fastest GPU first and NVML goes by PCI bus, so the orders agree only among GPUs of one kind.
    one_kind = len({pynvml.nvmlDeviceGetName(handle) for handle in handles}) == 1
    indices_agree = argument or one_kind or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    chosen = {}
    for name in names or present:
        if name.startswith("MIG-"):
            raise MeterError(f"{name} is a MIG slice, which cannot be metered apart from its GPU. {choices}")
        if name.isdecimal() and not indices_agree:
            raise MeterError(f"CUDA's GPU {name} may not be NVML's GPU {name} among different GPUs. {choices}")
        matches = [uuid for index, uuid in enumerate(present) if name == str(index) or uuid.startswith(name)]
        if len(matches) != 1:
            raise MeterError(f"{name!r} does not name one GPU. {choices}")
        chosen[matches[0]] = present[matches[0]]
    return chosen
