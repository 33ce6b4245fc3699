"""The descriptor of a model family. Nothing that it holds needs torch until a loaded model is pruned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from salicache.families.adapter import Adapter
from salicache.geometry import Geometry

CLIP_PIXELS: dict[str, Any] = {
    "pixel_mean": (0.48145466, 0.4578275, 0.40821073),
    "pixel_std": (0.26862954, 0.26130258, 0.27577711),
}
CLIP_VISION = {"image_size": 336, "patch_size": 14}
# A saved config.json leaves out the values that equal its class's defaults.
_TEXT_DEFAULTS = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_DEFAULT_KV_HEADS = {"mistral": 8, "qwen2": 32}
_DEFAULT_CONTEXTS = {"mistral": 131072, "qwen2": 32768, "llama": 2048}


class KnownModel(NamedTuple):
    """A released model, whose shape is known without a download."""

    name: str
    hub_id: str
    pattern: str  # finds it in the name that an engine serves it under
    geometry: Geometry


class VllmSupport(NamedTuple):
    """Where vLLM has the family. Its model's module is named after the `model_type`."""

    prefix: str  # of its classes
    architecture: str  # the plugin's name for it
    sampler: str = "opencv"  # the video back end that chooses its frames
    frame_counts: tuple[str, ...] = ("num_frames",)  # that back end's options that together fix their number


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json
    title: str
    geometry: Callable[[Mapping[str, Any]], Geometry]  # from config.json
    adapter: type[Adapter]
    known: tuple[KnownModel, ...]
    vllm: VllmSupport | None = None
    # Where the processor's settings decide the grid: the geometry with those of a video processor.
    with_processor: Callable[[Any, Mapping[str, Any]], Geometry] | None = None


def text_shape(text: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Geometry` that come from a language model's config."""
    text = {**_TEXT_DEFAULTS, **text}
    heads, kind = text["num_attention_heads"], text.get("model_type", "llama")
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    stretch = rope.get("factor", 1) if "linear" in (rope.get("rope_type"), rope.get("type")) else 1
    return {
        "layers": int(text["num_hidden_layers"]),
        "kv_heads": int(text.get("num_key_value_heads") or _DEFAULT_KV_HEADS.get(kind, heads)),
        "head_dim": int(text.get("head_dim") or text["hidden_size"] // heads),
        "context": int((text.get("max_position_embeddings") or _DEFAULT_CONTEXTS.get(kind, 0)) * stretch),
    }


def square_shape(config: Mapping[str, Any], side: Callable[[int], int]) -> dict[str, Any]:
    """The fields of `Geometry` for a tower that takes a fixed square. `side` pools the patches along an edge."""
    text, size = text_shape(config["text_config"]), int(config["vision_config"]["image_size"])
    patches = size // config["vision_config"]["patch_size"]
    return {**text, "image_size": size, "side": side(patches)}
