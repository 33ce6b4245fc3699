"""GPU energy meters, named by one string each."""

from pkgutil import resolve_name

from sweetspot.meters.base import Meter, MeterError, MeterUnreachable, Reading

__all__ = ["METER_FORMS", "Meter", "MeterError", "MeterUnreachable", "Reading", "open_meter"]

METER_FORMS = "nvml, nvml:GPU-UUID,..., trtllm:URL, dcgm:URL or dcgm:URL#GPU-UUID,..."

# Each kind is a module of this package, whose class takes the text after the colon.
_CLASSES = {"nvml": "NvmlMeter", "trtllm": "TrtllmMeter", "dcgm": "DcgmMeter"}


def open_meter(spec: str) -> Meter:
    """Open a meter and take its first reading; raises `MeterError` if there is none."""
    kind, _, argument = spec.partition(":")
    if kind not in _CLASSES:
        raise MeterError(f"Unknown meter {spec!r}. Give one of: {METER_FORMS}")
    meter: Meter = resolve_name(f"{__name__}.{kind}:{_CLASSES[kind]}")(argument)
    return meter
