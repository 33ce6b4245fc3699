"""Layers that keep a state of fixed size in place of a KV cache: linear attention and state-space models."""

import math

from sweetspot.hardware.config.fields import Block, Config, matrices

_TRAITS = ["recurrent layers"]


def linear_attention_block(config: Config) -> Block:
    if (own := config.section("linear_attn_config")).fields:
        return _kimi_delta(
            config, own.size("num_heads"), own.size("head_dim"), bool(own.fields.get("use_full_rank_gate"))
        )
    if config.family == "kimi_linear":
        return _kimi_delta(config, config.size("linear_num_heads"), config.size("linear_head_dim"), False)
    if "linear_num_value_heads" in config.fields:
        return _gated_delta(config)
    if any(name.startswith("mamba_") for name in config.fields):
        return mamba_block(config)
    raise config.unknown("has recurrent layers of a kind that is not known")


def _gated_delta(config: Config) -> Block:
    hidden, heads, key = config.hidden, config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    keys, values = config.size("linear_num_key_heads") * key, heads * config.size("linear_value_head_dim")
    parts = matrices(
        "linear_attn",
        in_proj_qkv=hidden * (2 * keys + values),
        in_proj_z=hidden * values,
        in_proj_ba=2 * hidden * heads,
        out_proj=values * hidden,
    )
    return Block(parts, state_values=key * values, traits=_TRAITS)


def _kimi_delta(config: Config, heads: int, width: int, full_rank_gate: bool) -> Block:
    hidden = config.hidden
    full, low_rank = hidden * heads * width, (hidden + heads * width) * width
    gate = full if full_rank_gate else low_rank
    parts = matrices("self_attn", qkv_proj=3 * full, f_proj=low_rank, b_proj=hidden * heads, g_proj=gate, o_proj=full)
    return Block(parts, state_values=heads * width * width, traits=_TRAITS)


def mamba_block(config: Config, name: str = "mamba") -> Block:
    hidden, state = config.hidden, config.size("ssm_state_size", "mamba_d_state")
    if heads := config.count("mamba_num_heads", "mamba_n_heads"):  # Mamba-2
        expanded = config.count("mamba_d_ssm") or config.count("mamba_expand") * hidden
        inner = expanded or heads * config.size("mamba_head_dim")
        selective = hidden * (2 * config.size("n_groups", "mamba_n_groups") * state + heads)
    else:
        inner = config.size("mamba_expand") * hidden
        rank = math.ceil(hidden / 16) if config.fields.get("mamba_dt_rank") == "auto" else config.size("mamba_dt_rank")
        selective = inner * (2 * rank + 3 * state)
    parts = matrices(name, in_proj=2 * hidden * inner + selective, out_proj=inner * hidden)
    return Block(parts, state_values=inner * state, traits=_TRAITS)
