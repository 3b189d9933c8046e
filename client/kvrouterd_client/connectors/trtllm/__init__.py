"""A KV connector for TensorRT-LLM. It has not run in the engine: see docs/tensorrt-llm.md."""

from kvrouterd_client.connectors.trtllm._scheduler import KvrouterdScheduler
from kvrouterd_client.connectors.trtllm._worker import KvrouterdWorker

__all__ = ["KvrouterdScheduler", "KvrouterdWorker"]
