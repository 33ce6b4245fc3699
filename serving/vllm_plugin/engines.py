"""What vLLM's HTTP server learns from its paced engines, of which data parallelism gives it several."""

import asyncio
import os
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any

from serving.vllm_plugin.paces import PACE_VARIABLE, SCHEDULER_NAME

_POLL_S, _POLL_WITH_A_LIMIT_S = 1.0, 0.05


class Engines:
    """The engines behind one of vLLM's HTTP servers. Make it in that server's event loop."""

    def __init__(self, state: Any) -> None:
        self._config, self._client, self._flags = state.vllm_config, state.engine_client.engine_core, state.args
        scheduler = self._config.scheduler_config.scheduler_cls
        self.paced = bool(os.environ.get(PACE_VARIABLE)) or scheduler == SCHEDULER_NAME
        self.tokens_per_step = 1.0
        self._tasks: set[asyncio.Task[Any]] = set()
        if self.paced:
            self._start(self._poll())

    def set_read(self, stream: str, read: bool) -> None:
        self._start(self._call("sweetspot_set_read", stream, read))

    def facts(self) -> dict[str, Any]:
        """What `sweetspot serve` needs to know of an engine that it started, however vLLM was told it."""
        config = self._config
        model, parallel, kv_dtype = config.model_config, config.parallel_config, config.cache_config.cache_dtype
        return {
            "model": model.model,
            "name": model.served_model_name,
            "tokenizer": model.tokenizer,
            "config": model.hf_config.to_dict(),
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "kv_dtype": None if kv_dtype == "auto" else kv_dtype,
            "prefix_cache": bool(config.cache_config.enable_prefix_caching),
            "max_batch": config.scheduler_config.max_num_seqs,
            "device": config.device_config.device_type,
            "device_ids": parallel.assigned_physical_gpu_ids,
            "gpus_per_rank": parallel.world_size,
            "ranks": len(self._client.core_engines),
            "local_ranks": parallel.data_parallel_size_local,
            "cors_origins": self._flags.allowed_origins,
            "front_end": {
                "root_path": self._flags.root_path,
                "allow_credentials": self._flags.allow_credentials,
                "allow_methods": self._flags.allowed_methods,
                "allow_headers": self._flags.allowed_headers,
            },
        }

    async def _poll(self) -> None:
        limits = self._config.scheduler_config
        limit = getattr(limits, "max_num_queued_reqs", None)
        while True:
            if statuses := await self._call("sweetspot_status"):
                for rank, status in enumerate(statuses):
                    _load_gauge().labels(self._config.model_config.served_model_name, rank).set(status["load"])
                self.tokens_per_step = max(status["tokens_per_step"] for status in statuses)
                if limit:  # a request that has sat through a rest might have ended by now, so it takes no one's place
                    limits.max_num_queued_reqs = limit + sum(status["rested_requests"] for status in statuses)
            await asyncio.sleep(_POLL_WITH_A_LIMIT_S if limit else _POLL_S)

    async def _call(self, method: str, *arguments: object) -> list[Any]:
        """Each engine's answer, or none if one has died, which vLLM reports itself."""
        call, engines = self._client._call_utility_async, self._client.core_engines
        with suppress(Exception):
            return await asyncio.gather(*(call(method, *arguments, engine=each) for each in engines))
        return []

    def _start(self, work: Coroutine[None, None, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


@cache
def _load_gauge() -> Any:
    from prometheus_client import Gauge

    meaning = "The share of the engine's capacity that its traffic needs at its pace. Rests are not load."
    return Gauge("sweetspot_load", meaning, ["model_name", "engine"], multiprocess_mode="mostrecent")
