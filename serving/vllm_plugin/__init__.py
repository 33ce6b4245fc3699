"""Pacing inside vLLM. It imports nothing of the gateway's, and vLLM only once vLLM calls it.

vllm serve MODEL --scheduler-cls serving.vllm_plugin.Scheduler --middleware serving.vllm_plugin.PaceHeader
"""

from serving.vllm_plugin.header import PaceHeader
from serving.vllm_plugin.hooks import Scheduler

__all__ = ["PaceHeader", "Scheduler"]
