"""The kinds of engine. One that needs anything of its own has a file."""

from serving.api.dialects import Json
from serving.upstreams.kinds.base import EngineKind
from serving.upstreams.kinds.sglang import Sglang
from serving.upstreams.kinds.trtllm import Trtllm
from serving.upstreams.kinds.vllm import Vllm

_BY_OWNER = {
    "vllm": Vllm("vllm"),
    "tensorrt_llm": Trtllm("trtllm"),
    "llamacpp": EngineKind("llama-server"),
    "sglang": Sglang("sglang"),
    # LiteLLM lists its models so, and its /health sends each one a request.
    "openai": EngineKind(None, has_health=False),
}


def kind_of(entry: Json) -> EngineKind:
    """The kind of engine that an entry of `/v1/models` comes from."""
    return _BY_OWNER.get(str(entry.get("owned_by"))) or EngineKind(None)
