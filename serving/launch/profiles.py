"""The profile for a launched engine: a shipped one that matches, or else one derived from its config and its GPU."""

import json
from pathlib import Path
from typing import Any

from serving.errors import log
from serving.launch.hardware import Gpus
from serving.upstreams.models import describes
from sweetspot import DEFAULT_PROFILE, InputError, Profile, load_profile, profile_names
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.gpu import load_gpu
from sweetspot.hardware.layout import load_layout


def choose_profile(facts: dict[str, Any], gpus: Gpus | None, scratch: Path) -> tuple[Profile, bool]:
    """A profile, and whether it describes this engine. One that does not is only where learning starts."""
    profile, matches = load_profile(DEFAULT_PROFILE), False
    if gpus and (shipped := _shipped(facts, gpus)):
        profile, matches = shipped, True
    elif gpus:
        try:
            profile, matches = _derived(facts, gpus, scratch)
        except InputError as error:
            log.warning("No profile could be derived for this model. %s", error)
    log.info("Using the %s profile %s.", profile.source, profile.name)
    return profile, matches


def _shipped(facts: dict[str, Any], gpus: Gpus) -> Profile | None:
    if gpus.number > 1 or facts["quantization"] or facts["kv_dtype"] or facts["dtype"] not in ("bfloat16", "float16"):
        return None
    entry = {"id": facts["name"], "root": facts["model"], "owned_by": "vllm"}
    return next(
        (each for each in map(load_profile, profile_names()) if each.gpu == gpus.name and describes(each, entry)), None
    )


def _derived(facts: dict[str, Any], gpus: Gpus, scratch: Path) -> tuple[Profile, bool]:
    try:
        gpu, known = str(load_gpu(gpus.name).key), True
    except InputError:
        log.warning("There is no data sheet for the %s, so the profile starts from an H100's.", gpus.name)
        gpu, known = "h100", False
    config = facts["config"] | {"_name_or_path": facts["name"]}
    (scratch / "config.json").write_text(json.dumps(config))
    on_loading = None if config.get("quantization_config") else facts["quantization"]
    options = {"weight_dtype": on_loading, "kv_dtype": facts["kv_dtype"], "tensor_parallel": gpus.number}
    return derive(load_layout(scratch, gpu, **options)), known
