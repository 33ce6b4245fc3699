"""Reading a model's shape from a Hugging Face config.json."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweetspot.errors import InputError
from sweetspot.files import file_errors, read_json
from sweetspot.hardware.config.feed_forward import active_expert_share
from sweetspot.hardware.config.fields import Config
from sweetspot.hardware.config.layers import layer_blocks
from sweetspot.hardware.config.quantization import PLAIN, Format, Quantization, named_format
from sweetspot.hardware.shape import ModelShape, Weights
from sweetspot.model_files import is_local, model_file

# Where a config is silent, transformers ties the embeddings of these families.
_TIED = {"opt", "gpt2", "gpt_bigcode", "bloom", "falcon", "mpt", "starcoder2", "cohere", "cohere2"}
_TIED |= {"gemma", "gemma2", "gemma3_text", "gemma4_text"}


def load_shape(
    model: str | os.PathLike[str], weight_dtype: str | None = None, kv_dtype: str | None = None
) -> ModelShape:
    """Read the shape of a model, which is given as a config.json, a folder that holds one, or a hub id."""
    text = os.fspath(model)
    _refuse_weights(text)
    path = Path(text) if is_local(text) and not os.path.isdir(text) else model_file(text, "config.json")  # noqa: PTH112
    if path is None:
        raise InputError(f"Cannot find a config.json for {text}. Check the folder, or the hub id and the connection.")
    outer = read_json(path)
    inner = outer.get("text_config") or outer.get("llm_config")
    fields = outer | inner if isinstance(inner, dict) else outer
    fields["quantization_config"] = (
        fields.get("quantization_config") or outer.get("quantization_config") or _quantization_beside(text)
    )
    local = Path(text).resolve()
    name = outer.get("_name_or_path") or (
        local.parent.name if local.name == "config.json" else text.removesuffix(".json")
    )
    return _shape(Config(fields, text), str(name), weight_dtype, kv_dtype)


def _shape(config: Config, name: str, weight_dtype: str | None, kv_dtype: str | None) -> ModelShape:
    layers, share = layer_blocks(config), active_expert_share(config)
    quantization = Quantization(config, weight_dtype)
    kv_bytes = named_format(kv_dtype, "KV").stored if kv_dtype else quantization.kv_bytes
    blocks = [block for layer in layers for block in layer]
    matrices = [
        (matrix, quantization.of_matrix(number, matrix))
        for number, layer in enumerate(layers)
        for block in layer
        for matrix in block.matrices
    ]
    if not matrices:
        raise InputError(f"{config.place}: its layers have no weights.")
    vocabulary = config.size("vocab_size") * config.hidden
    tables = 0 if config.fields.get("tie_word_embeddings", config.family in _TIED) else vocabulary
    tables += config.count("vocab_size_per_layer_input") * config.count("hidden_size_per_layer_input") * len(layers)
    state_type = config.fields.get("mamba_ssm_cache_dtype") or config.fields.get("mamba_ssm_dtype")
    traits = {trait for block in blocks for trait in block.traits} | {
        f"{int(8 * format_.stored)}-bit {'experts' if matrix.routed else 'weights'}"
        for matrix, format_ in matrices
        if format_ != PLAIN
    }
    if kv_bytes != PLAIN.stored:
        traits.add("a KV cache of other than 16 bits")
    return ModelShape(
        name=name,
        layers=len(layers),
        hidden=config.hidden,
        heads=config.heads,
        context_tokens=_context_tokens(config),
        dense=_weights((matrix.parameters, format_) for matrix, format_ in matrices if not matrix.routed),
        experts=_weights((matrix.parameters, format_) for matrix, format_ in matrices if matrix.routed),
        active_expert_share=share,
        head=_weights([(vocabulary, quantization.of_head())]),
        tables=_weights([(tables, quantization.of_tables())]),
        attention=tuple(
            replace(each, token_bytes=each.token_bytes * kv_bytes * count, pair_flops=each.pair_flops * count)
            for each, count in Counter(each for block in blocks for each in block.attention).items()
        ),
        state_bytes=sum(block.state_values for block in blocks) * (4 if state_type == "float32" else 2),
        traits=frozenset(traits),
    )


def _weights(matrices: Iterable[tuple[int, Format]]) -> Weights:
    sizes = [(count, count * each.stored, count * each.multiplied) for count, each in matrices]
    return Weights(*map(sum, zip(*sizes, strict=True)))


def _context_tokens(config: Config) -> int | None:
    """The model's context length. Some configs leave the positions as they were before YaRN stretched them."""
    positions = config.count("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
    rope = config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")
    factor = rope.fields.get("factor")
    if "yarn" in (rope.fields.get("rope_type"), rope.fields.get("type")) and isinstance(factor, int | float):
        original = rope.count("original_max_position_embeddings") or positions
        positions = max(positions, int(original * factor) if 0 < factor < 1e6 else 0)
    return positions or None


def _quantization_beside(model: str) -> Any:
    """The quantization config that NVIDIA's Model Optimizer keeps in a file of its own, if there is one."""
    folder = str(Path(model).absolute().parent) if Path(model).name == "config.json" else model
    return read_json(path).get("quantization") if (path := model_file(folder, "hf_quant_config.json")) else None


def _refuse_weights(model: str) -> None:
    """Say what to give instead of a file of weights, or of a folder or repository that holds only GGUF files."""
    path, name = Path(model), model.lower()
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        gguf = not (path / "config.json").exists() and any(path.glob("*.gguf"))
    elif os.path.isfile(path):  # noqa: PTH113
        with file_errors("read", path), path.open("rb") as file:
            gguf = file.read(4) == b"GGUF"  # Ollama's files have no suffix
    else:
        gguf = bool(re.search(r"[-_.]gguf(:\w+)?$", name))
    if gguf:
        raise InputError(
            f"{model} is a model in GGUF, llama.cpp's format for weights, which has no config.json. Give the hub id or "
            "the config.json of the model that it was made from, with --weight-dtype int4 for Q4 or int8 for Q8."
        )
    if name.endswith((".safetensors", ".bin", ".pt", ".pth")):
        raise InputError(f"{model} holds a model's weights. Give the config.json that lies beside it.")
