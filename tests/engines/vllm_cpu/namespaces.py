"""Runs in vLLM's environment: the namespace that each set of engine arguments gets, or its refusal.

It reads the arguments by name as JSON from the first argument, and writes to the file named by the second.
"""

import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors.vllm._identity import adapter_settings
from kvrouterd_client.connectors.vllm._layout import namespace_of


def identify(arguments):
    defaults = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "block_size": 32}
    config = EngineArgs(**defaults | arguments).create_engine_config()
    try:
        namespace = namespace_of(Settings(model="one-name"), config)
    except ValueError as error:
        return {"refusal": str(error)}
    return {"pages": f"{namespace.model} {namespace.kv_format}", "adapters": adapter_settings(config)}


if __name__ == "__main__":
    found = {name: identify(arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2]).write_text(json.dumps(found))
