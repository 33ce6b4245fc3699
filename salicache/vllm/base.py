"""What the plugin's models share, and the checks that vLLM has what they rely on."""

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NoReturn

import torch
import vllm

from salicache.errors import InputError, UnsupportedModelError
from salicache.families import FAMILIES, model_geometry
from salicache.vllm import pruning
from salicache.vllm.decoding import VideoBackend
from salicache.vllm.settings import KEY, PluginSettings, VideoBudget

_MODELS = "salicache.vllm.models"
TESTED_VERSIONS = ("0.26", "0.35")
PIXELS, KEPT = "pixel_values_videos", "salicache_kept"
FIELDS = (PIXELS, KEPT, "salicache_weights", "salicache_levels")  # those of pruning.PlannedVideo
PROCESSOR_KWARGS = ("hf_kwargs", "hf_processor_mm_kwargs")  # one argument: its name in 0.35, and in 0.26


def unsupported(problem: str) -> NoReturn:
    raise RuntimeError(
        f"salicache cannot run on vLLM {vllm.__version__}: {problem}. "
        f"It is tested with vLLM {' and '.join(TESTED_VERSIONS)}; install one of those."
    )


def need(module: str, path: str, *parameters: str | tuple[str, ...]) -> Any:
    """A part of vLLM, once it is known to exist and to take these parameters (a tuple gives alternatives)."""
    try:
        found: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        unsupported(f"{module}.{path} is missing ({error})")
    for wanted in parameters:
        names = {wanted} if isinstance(wanted, str) else set(wanted)
        if not names & inspect.signature(found).parameters.keys():
            unsupported(f"{module}.{path} takes no {' or '.join(sorted(names))}")
    return found


need("vllm.multimodal.processing", "ProcessorInputs", "mm_data_items", "hf_processor_mm_kwargs")
need("vllm.multimodal.processing", "PromptReplacement", "modality", "replacement")
need("vllm.config.multimodal", "MultiModalConfig", "mm_processor_kwargs")
_batched = need("vllm.multimodal.inputs", "MultiModalFieldConfig.batched", "keep_on_cpu")
_items = need("vllm.multimodal.parse", "MultiModalDataItems")
VideoItems = need("vllm.multimodal.parse", "VideoProcessorItems", "data")
_register = need("vllm.multimodal", "MULTIMODAL_REGISTRY.register_processor", "info", "dummy_inputs")
_log = need("vllm.logger", "init_logger")("vllm.salicache")


def _settings(model_config: Any) -> PluginSettings:
    config = model_config.hf_config
    return PluginSettings(getattr(config, KEY, None), model_geometry(config), model_config.dtype.itemsize)


def _without_budget(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != KEY}


def _outputs(result: Any) -> Any:
    return result[1] if isinstance(result, tuple) else result  # 0.26 returns the prompt too


class ProcessorMixin:
    """Plans videos in vLLM's processor. A kind of model adds `_as_bytes` and `_plan`."""

    info: Any
    _fields: tuple[str, ...] = FIELDS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._salicache = _settings(self.info.ctx.model_config)
        geometry, videos = self._salicache.geometry, self.info.get_hf_processor().video_processor
        with_processor = FAMILIES[geometry.family].with_processor
        VideoBackend.geometry = with_processor(geometry, {"size": videos.size}) if with_processor else geometry
        self._is_plain = not self.info.ctx.get_mm_config().mm_processor_kwargs
        # A video that is kept whole must give stock vLLM's output, and the decoder is not told a request's budget.
        always_prunes = self._salicache.budget.options.keep < 1 and not self._salicache.per_request
        can_scale = bool(with_processor) or _takes_square(videos, geometry.image_size)
        VideoBackend.scales = always_prunes and self._is_plain and can_scale
        self._model_normalises = bool(getattr(self.info.ctx.get_mm_config(), "mm_device_do_normalize", False))  # 0.35
        dtype = self.info.ctx.model_config.dtype
        self._levels = None if self._model_normalises else pruning.pixel_levels(videos, dtype)

    def apply(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Processes a request with its budget among the arguments, which vLLM hashes into every cache key."""
        arguments = _without_budget(inputs.hf_processor_mm_kwargs)
        if inputs.mm_data_items.get_count("video", strict=False):
            arguments[KEY] = self._salicache.for_request(inputs.hf_processor_mm_kwargs.get(KEY)).to_json()
        stock: Any = super()
        return stock.apply(replace(inputs, hf_processor_mm_kwargs=arguments), *args, **kwargs)

    def _apply_hf_processor_main(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        arguments = inspect.signature(stock._apply_hf_processor_main).bind(*args, **kwargs).arguments
        name = next(name for name in PROCESSOR_KWARGS if name in arguments)
        budget, options, items = arguments[name].get(KEY), _without_budget(arguments[name]), arguments["mm_items"]
        if budget and "enable_hf_prompt_update" in arguments:  # 0.26 would let transformers write the placeholders
            arguments["enable_hf_prompt_update"] = False

        def process(items: Any, options: Mapping[str, Any]) -> Any:
            return stock._apply_hf_processor_main(**{**arguments, "mm_items": items, name: options})

        is_plain = self._is_plain and options.keys() <= {"do_sample_frames"}  # others could change what a byte means
        has_frames = isinstance(items.get("video"), VideoItems) and len(items["video"])
        videos = self._as_bytes(items["video"]) if budget and is_plain and has_frames else None
        if videos is None:
            result = process(items, options)
        else:
            result = process(_items({"video": videos}), options | pruning.AS_BYTES)
            if others := {modality: each for modality, each in items.items() if modality != "video" and len(each)}:
                _outputs(result).update(_outputs(process(_items(others), options)))
        if budget and PIXELS in _outputs(result):
            planned = self._plan(_outputs(result), VideoBudget.from_json(budget), videos)
            # In a list of its own, a tensor is not copied into a batch.
            for field, tensors in zip(self._fields, zip(*planned, strict=True), strict=True):
                _outputs(result)[field] = [[tensor] for tensor in tensors]
        return result

    def _get_mm_fields_config(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        stock: Any = super()
        ours = {name: _batched("video", keep_on_cpu=True) for name in self._fields}
        return {**stock._get_mm_fields_config(*args, **kwargs), **ours}

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> list[Any]:
        def placeholders(item_idx: int) -> list[int]:
            item = out_mm_kwargs["video"][item_idx]
            if KEPT not in item:
                raise InputError("salicache found no pixels to plan from; send a video, not its embeddings.")
            return [self.info.get_hf_config().video_token_id] * (int(item[KEPT].data[0].sum()) + self._markers(item))

        stock: Any = super()
        updates = stock._get_prompt_updates(mm_items, _without_budget(hf_processor_mm_kwargs), out_mm_kwargs)
        return [replace(each, replacement=placeholders) if each.modality == "video" else each for each in updates]

    def _markers(self, item: Any) -> int:
        """The embeddings of a planned video that are not visual tokens."""
        return self._salicache.geometry.markers_per_video

    def _as_bytes(self, videos: Any) -> Any:
        """The videos, if they can stay 8-bit until the worker."""
        raise NotImplementedError

    def _plan(self, outputs: Any, budget: VideoBudget, as_bytes: Any) -> list[tuple[torch.Tensor, ...]]:
        """The `_fields` of each video. `as_bytes` is what `_as_bytes` gave, or None."""
        raise NotImplementedError


def _takes_square(videos: Any, size: int) -> bool:
    return size in (videos.size.get("height"), videos.size.get("shortest_edge"))


def videos_in(kwargs: Mapping[str, Any], fields: tuple[str, ...]) -> list[list[torch.Tensor]] | None:
    """These fields of each video that reached the model."""
    if kwargs.get(PIXELS) is None:
        return None
    if not kwargs.keys() >= set(fields):
        unsupported("a video reached the model without its plan")
    return [[boxed[0] for boxed in video] for video in zip(*(kwargs[name] for name in fields), strict=True)]


class ModelMixin:
    def _start_pruning(self, vllm_config: Any, family: str) -> None:
        if (found := vllm_config.model_config.hf_config.model_type) != family:
            raise UnsupportedModelError(f"{type(self).__name__} cannot run a {found} model; use `salicache serve`.")
        if getattr(vllm_config.lora_config, "enable_tower_connector_lora", False):
            raise InputError("salicache cannot prune with LoRA in the tower; drop --enable-tower-connector-lora.")
        self._salicache = settings = _settings(vllm_config.model_config)
        budget = settings.budget
        _log.info("Each video keeps at most %g of its tokens (max_tokens=%s).", budget.options.keep, budget.max_tokens)
        if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
            _log.warning("salicache is untested on vLLM %s, though all that it relies on is there.", vllm.__version__)


def pruning_model(mixins: tuple[type, type, type, type], relied_on: Mapping[str, list[Any]], module: str) -> Any:
    """Subclasses a family's info, dummy inputs, processor and model, once they have all that is `relied_on`."""
    family = FAMILIES[module].vllm
    assert family is not None
    find = partial(need, f"vllm.model_executor.models.{module}")
    shared: dict[str, list[Any]] = {
        "ProcessingInfo": [("get_mm_max_tokens_per_item", "seq_len", "mm_counts"), ("get_hf_processor",)],
        "DummyInputsBuilder": [],
        "MultiModalProcessor": [
            ("apply", "inputs"),
            ("_apply_hf_processor_main", "mm_items", PROCESSOR_KWARGS),
            ("_get_mm_fields_config",),
            ("_get_prompt_updates", "mm_items", "hf_processor_mm_kwargs", "out_mm_kwargs"),
        ],
        "ForConditionalGeneration": [("_parse_and_validate_video_input",)],
    }
    for kind, methods in shared.items():
        for method, *parameters in (*methods, *relied_on.get(kind, ())):
            find(f"{family.prefix}{kind}.{method}", *parameters)
    info, dummy, processor, model = zip(mixins, (find(family.prefix + kind) for kind in shared), strict=True)

    def __init__(self: Any, *, vllm_config: Any, prefix: str = "") -> None:  # vLLM reads this signature
        model[1].__init__(self, vllm_config=vllm_config, prefix=prefix)
        self._start_pruning(vllm_config, module)

    def subclass(name: str, bases: tuple[type, type], **members: Any) -> Any:
        return type(bases[1])(family.architecture + name, bases, {"__module__": _MODELS, **members})

    register = _register(
        subclass("Processor", processor), info=subclass("Info", info), dummy_inputs=subclass("DummyInputs", dummy)
    )
    return register(subclass("", model, __init__=__init__))
