"""Model families. Each is one module here with a `FAMILY`, the only code that knows that model's internals."""

import importlib
import json
import os
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from salicache.errors import InputError, UnsupportedModelError
from salicache.families.adapter import Adapter
from salicache.families.family import Family
from salicache.geometry import Geometry

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {each.FAMILY.model_type: each.FAMILY for each in _MODULES if hasattr(each, "FAMILY")}
KNOWN_MODELS = {known.name: known for family in FAMILIES.values() for known in family.known}
_PROCESSOR_FILES = ("processor_config.json", "video_preprocessor_config.json", "preprocessor_config.json")


def model_geometry(model: Any) -> Geometry:
    """The geometry of a known name, a Hub id, a folder or config.json, a config (object or dict), or a model."""
    if isinstance(model, Geometry):
        return model
    if isinstance(model, str | Path):
        names = {name.lower(): each for each in KNOWN_MODELS.values() for name in (each.name, each.hub_id)}
        return known.geometry if (known := names.get(str(model).lower())) else _from_files(str(model))
    config = getattr(model, "config", model)
    values = config.to_dict() if hasattr(config, "to_dict") else config
    family = values.get("model_type") if isinstance(values, Mapping) else type(model).__name__
    if not isinstance(family, str) or family not in FAMILIES:
        titles = ", ".join(each.title for each in FAMILIES.values())
        raise UnsupportedModelError(f"Models of type {family!r} are not supported; salicache works with {titles}.")
    try:
        geometry = FAMILIES[family].geometry(values)
        for name in ("image_size", "side", "layers", "kv_heads", "head_dim", "frames_per_token"):
            if not isinstance(value := getattr(geometry, name), int) or value < 1:
                raise ValueError(f"{name} comes to {value}")
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The {family} config has a missing or bad value ({error}); give a complete one.") from None
    return geometry


def served_geometry(name: str) -> Geometry | None:
    """Of the known model that an engine's name for its model points to."""
    return next((each.geometry for each in KNOWN_MODELS.values() if re.search(each.pattern, name, re.I)), None)


def adapter_for(model: Any) -> Adapter:
    """The adapter of a loaded transformers model."""
    geometry = model_geometry(getattr(model, "config", None) or {"model_type": type(model).__name__})
    if not (hasattr(model, "generate") and hasattr(getattr(model, "model", None), "get_image_features")):
        raise UnsupportedModelError(
            f"A {type(model).__name__} is not supported; load the model with AutoModelForImageTextToText, "
            "and if it is wrapped (PEFT, DataParallel), pass the model inside."
        )
    return FAMILIES[geometry.family].adapter(model, geometry)


def _from_files(name: str) -> Geometry:
    geometry = model_geometry(_read(name, "config.json"))
    if with_processor := FAMILIES[geometry.family].with_processor:
        folder = str(Path(name).parent) if Path(name).is_file() else name
        for file in _PROCESSOR_FILES:
            with suppress(InputError, AttributeError, KeyError, TypeError):
                settings = _read(folder, file)
                return with_processor(geometry, settings.get("video_processor", settings))
    return geometry


def _read(name: str, file: str) -> Any:
    path = Path(name)
    advice = f"give a Hub id, a folder with a config.json, or one of {', '.join(KNOWN_MODELS)}"
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if name.count("/") != 1 or name.startswith((".", "/")):
            raise InputError(f"The model {name!r} is unknown; {advice}.")
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(name, file))
        except Exception as error:  # the client raises its transport's errors as well as its own
            raise InputError(f"Cannot fetch the config of {name!r} ({type(error).__name__}); {advice}.") from None
    try:
        return json.loads((path / file if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read a model config from {name!r} ({error}); {advice}.") from None
