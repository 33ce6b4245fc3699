"""Feed-forward layers, dense or a mixture of experts."""

from sweetspot.errors import InputError
from sweetspot.hardware.config.attention import borrows_cache
from sweetspot.hardware.config.fields import Block, Config, Matrix, matrices

_UNGATED = {"opt", "gpt2", "gpt_neox", "gptj", "gpt_bigcode", "bloom", "falcon", "phi", "mpt", "starcoder2"}
_UNGATED |= {"nemotron", "nemotron_h", "apertus", "arcee", "fuyu", "persimmon", "jais2"}
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k", "moe_top_k")
_INNER = ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")
_SHARED_SIZE = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)


def active_expert_share(config: Config) -> float:
    """The share of a layer's routed experts that one token uses; 1 for a dense model."""
    if not any(name in config.fields for name in _EXPERTS) and any(
        "expert" in name and value for name, value in config.fields.items()
    ):
        raise config.unknown("describes its experts in a way that is not known")
    if (experts := config.count(*_EXPERTS)) < 2:
        return 1.0
    if (chosen := config.size(*_CHOSEN)) > experts:
        raise InputError(f"{config.place}: num_experts_per_tok is {chosen}, and there are only {experts} experts.")
    return chosen / experts


def feed_forward_block(config: Config, layer: int) -> Block:
    if not _has_experts(config, layer):
        if (inner := config.of_layer(layer, "intermediate_size")) is not None:
            config = Config(config.fields | {"intermediate_size": inner}, config.place)
        return dense_block(
            config, doubled=bool(config.fields.get("use_double_wide_mlp")) and borrows_cache(config, layer)
        )
    if config.fields.get("enable_moe_block"):  # Gemma 4 runs its experts beside a whole dense layer
        mixture = mixture_block(config, "moe")
        if config.count(*_SHARED_SIZE):  # the same layer, described as a shared expert
            return mixture
        return Block([*dense_block(config).matrices, *mixture.matrices], traits=mixture.traits)
    return mixture_block(config)


def dense_block(config: Config, name: str = "mlp", doubled: bool = False) -> Block:
    own = ("intermediate_size_mlp", "dense_intermediate_size")
    if config.family == "granitemoehybrid":
        own = ("shared_intermediate_size", "intermediate_size")
    inner = config.size(*own, *_INNER, default=4 * config.hidden if config.family in _UNGATED else None)
    return Block(_projections(config, name, config.hidden * inner * (2 if doubled else 1)))


def mixture_block(config: Config, name: str = "mlp") -> Block:
    hidden, experts = config.hidden, config.size(*_EXPERTS)
    size = config.size("moe_intermediate_size", *_INNER)
    shared_experts = config.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    shared = config.size(*_SHARED_SIZE, default=size * (shared_experts or config.family == "llama4_text"), least=0)
    latent = config.count("moe_latent_size", "routed_expert_hidden_size")
    routed = _projections(config, f"{name}.experts.0", experts * (latent or hidden) * size)
    parts = [
        *matrices(name, gate=hidden * experts, latent_proj=2 * hidden * latent),
        *_projections(config, f"{name}.shared_experts", hidden * shared),
        *(matrix._replace(routed=True) for matrix in routed),
    ]
    return Block(parts, traits=["mixture of experts"])


def _projections(config: Config, name: str, each: int) -> list[Matrix]:
    return matrices(name, gate_proj=each * (config.family not in _UNGATED), up_proj=each, down_proj=each)


def _has_experts(config: Config, layer: int) -> bool:
    if config.count(*_EXPERTS) < 2 or layer in config.listed("mlp_only_layers"):
        return False
    if (kind := config.of_layer(layer, "mlp_layer_types", "moe_layer_freq")) is not None:
        return kind not in (0, "dense")
    if isinstance(numbers := config.fields.get("moe_layers_enum"), str):
        return str(layer) in numbers.replace(" ", "").split(",")
    if period := config.count("expert_layer_period"):
        return layer % period == config.count("expert_layer_offset")
    first = config.count("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
    every = config.size("decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step", default=1)
    return layer >= first and (layer + 1) % every == 0
