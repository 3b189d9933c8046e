"""Runs in vLLM's environment: a prefill engine and a HiSparse decoder, which need a GPU, without one.

The engine core, scheduler, cache planning, tensor layout, MultiConnector and HiSparse's scheduler side are
vLLM's own. The model and HiSparse's GPU worker are replaced: a token's KV is a function of its prefix, and
each forward checks the KV of all earlier tokens.

It reads its task as JSON from the first argument, and writes what it saw to the file named by the second.
"""

import json
import os
import random
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.hisparse import connector as hisparse_connector
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.hisparse.backend import HiSparseBackend
from vllm.v1.hisparse.binding import allocate_hisparse_kv_caches, resolve_hisparse_specs
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SparseCacheRole
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

from kvrouterd_client.connectors.vllm import _connector

PAGE_TOKENS, LAYERS = 64, 2
# DeepSeek V3.2's rows: 512 NoPE and 64 RoPE values, and the indexer's 128 bytes and a scale.
ROWS = {SparseCacheRole.SPARSE: (576, torch.bfloat16), SparseCacheRole.INDEXER: (132, torch.uint8)}


class Backend(HiSparseBackend):
    supports_shared_host_pool = True


class Attention:
    get_name = full_cls_name = staticmethod(lambda: "SPARSE")
    get_supported_kernel_block_sizes = staticmethod(lambda *_: [PAGE_TOKENS])


class Layer(AttentionLayerBase):
    def __init__(self, role):
        self.role = role

    def get_attn_backend(self):
        return Attention

    def get_kv_cache_config(self, config):
        width, dtype = ROWS[self.role]
        sizes = {"block_size": PAGE_TOKENS, "num_kv_heads": 1, "max_tp_shards": 1, "head_size": width}
        return FullAttentionManager.layer_config(MLAAttentionSpec(**sizes, dtype=dtype, cache_role=self.role))


class HiSparseWorker:
    """Says that each copy between the host pool and the GPU has ended. The model here reads the host pool."""

    def __init__(self, *_):
        self._transfers = []

    def start_step(self, metadata, *_, **__):
        self._transfers += [each.transfer_id for each in metadata.command.page_transfers]

    def take_transfer_updates(self):
        ended, self._transfers = self._transfers, []
        return ended, ended

    def take_completed_host_copies(self):
        return []

    def __getattr__(self, name):
        return lambda *_: None


def kv_of(name, tokens, row_bytes):
    """A row for each token, which depends on the layer and on all tokens up to it."""
    seeds = np.cumsum(np.array(tokens, np.uint64) * np.arange(1, len(tokens) + 1, dtype=np.uint64))
    columns = np.arange(row_bytes, dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()))
    return torch.from_numpy((np.outer(seeds, columns) % 251).astype(np.uint8))


class Ranks(Executor):
    """All the tensor-parallel ranks, in this process."""

    def _init_executor(self):
        self.ranks = self.parallel_config.tensor_parallel_size
        self.layers = {f"layers.{n}.{role}": Layer(role) for n in range(LAYERS) for role in ROWS}
        self.vllm_config.compilation_config.static_forward_context.update(self.layers)
        self.workers, self.computed_tokens, self.wrong_rows = [], 0, 0

    def collective_rpc(self, *_, **__):
        return [None] * self.ranks

    def check_health(self):
        pass

    def compile_or_warm_up_model(self):
        return []

    def determine_available_memory(self):
        return [64 << 20] * self.ranks

    def get_supported_kv_cache_layouts(self):
        return [["LBHNC", "BLHNC"]] * self.ranks

    def get_kv_cache_layer_configs(self):
        configs = {name: layer.get_kv_cache_config(self.vllm_config) for name, layer in self.layers.items()}
        if self.vllm_config.attention_config.hisparse_config:
            configs = resolve_hisparse_specs(self.vllm_config, configs, self.layers)
        return [configs] * self.ranks

    def initialize_from_config(self, cache_configs):
        layout, cpu, pools = self.cache_config.get_resolved_kv_cache_layout(), torch.device("cpu"), {}
        for rank, config in enumerate(cache_configs):
            sizes = [PAGE_TOKENS] * len(config.kv_cache_groups)
            if config.host_group_ids:
                owner = 0 if config.hisparse_shared_host_pool else rank
                size = next(each.size for each in config.kv_cache_tensors if each.host_resident)
                backing = pools.setdefault(owner, torch.zeros(size, dtype=torch.int8))
                pool = SimpleNamespace(allocate=lambda _, backing=backing: backing)
                tensors = allocate_hisparse_kv_caches(config, cpu, layout, sizes, pool)
            else:
                tensors = allocate_kv_cache(config, cpu, layout, sizes)
            connector = KVConnectorFactory.create_connector(self.vllm_config, KVConnectorRole.WORKER, config)
            with (
                patch.object(_connector, "get_pp_group", lambda: SimpleNamespace(rank_in_group=0)),
                patch.object(_connector, "get_tensor_model_parallel_rank", lambda rank=rank: rank),
            ):
                connector.register_kv_caches(tensors)
            self.workers.append((connector, tensors, config))
        self.host_pools = len(pools)

    def get_kv_connector_handshake_metadata(self):
        return [{(0, rank): each[0].get_handshake_metadata()} for rank, each in enumerate(self.workers)]

    def run(self, scheduler, step):
        outputs, requests = [], list(step.num_scheduled_tokens)
        self.computed_tokens += step.total_num_scheduled_tokens
        for connector, tensors, config in self.workers:
            connector.bind_connector_metadata(step.kv_connector_metadata)
            connector.start_load_kv(None)
            for request_id, count in step.num_scheduled_tokens.items():
                self._forward(scheduler, request_id, count, tensors, config)
            connector.wait_for_save()
            results = connector.get_transfer_results(step.finished_req_ids)
            output = KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                invalid_block_ids=connector.get_block_ids_with_load_errors(),
                kv_connector_worker_meta=connector.build_connector_worker_meta(),
            )
            connector.clear_connector_metadata()
            sampled = [[7] for _ in requests]
            outputs.append(
                ModelRunnerOutput(req_ids=requests, sampled_token_ids=sampled, kv_connector_output=output)
            )
        return self.kv_output_aggregator.aggregate(outputs)

    def _forward(self, scheduler, request_id, count, tensors, config):
        request, tables = scheduler.requests[request_id], scheduler.kv_cache_manager.get_block_ids(request_id)
        end = request.num_computed_tokens
        positions, old, new = torch.arange(end), slice(end - count), slice(end - count, end)
        for group in config.transfer_group_ids:
            blocks, rows = torch.tensor(tables[group])[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            for name in config.kv_cache_groups[group].layer_names:
                cache = tensors[name].view(torch.uint8)[:, 0]
                expected = kv_of(name, request.all_token_ids[:end], cache.shape[-1])
                self.wrong_rows += int((cache[blocks[old], rows[old]] != expected[old]).any(1).sum())
                cache[blocks[new], rows[new]] = expected[new]

    def shutdown(self):
        for connector, *_ in self.workers:
            connector.shutdown()


class Engine:
    def __init__(self, model, transfer_config, ranks=1):
        sizes = {"max_model_len": 1024, "max_num_seqs": 4, "block_size": PAGE_TOKENS}
        config = EngineArgs(
            model,
            **sizes,
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            tensor_parallel_size=ranks,
            distributed_executor_backend="mp",
            kv_transfer_config=KVTransferConfig(**transfer_config),
        ).create_engine_config()
        self.core = EngineCore(config, Ranks, False)
        self.ranks = self.core.model_executor

    def generate(self, prompt, tokens, params=None):
        extra = {"kv_transfer_params": params} if params else None
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, extra_args=extra)
        request = Request(
            os.urandom(8).hex(), prompt, sampling, None, block_hasher=self.core.request_block_hasher
        )
        scheduler, returned, deadline_s = self.core.scheduler, None, time.monotonic() + 60
        self.ranks.computed_tokens = self.ranks.wrong_rows = 0
        scheduler.add_request(request)
        while scheduler.has_requests():
            assert time.monotonic() < deadline_s
            step = scheduler.schedule()
            for batch in scheduler.update_from_output(step, self.ranks.run(scheduler, step)).values():
                returned = next((each.kv_transfer_params for each in batch.outputs), None) or returned
            time.sleep(0.001)
        assert request.num_output_tokens == tokens, request.status
        return {
            "prompt_tokens_computed": self.ranks.computed_tokens - (tokens - 1),
            "wrong_rows": self.ranks.wrong_rows,
            "params": returned,
        }

    def prefill(self, prompt):
        return self.generate(prompt, 1, {"do_remote_decode": True})["params"]


def beside_hisparse(connector, role="kv_consumer"):
    host_pool = {"kv_connector_extra_config": {"host_pool_gib": 0.02}}
    ours = {name: value for name, value in connector.items() if name != "kv_load_failure_policy"}
    connectors = [
        {"kv_connector": "HiSparseConnector", "kv_role": "kv_both", **host_pool},
        ours | {"kv_role": role},
    ]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": connectors},
    }


def new_prompt(tokens):
    return random.choices(range(100, 500), k=tokens)


def main(task):
    model, seen = task["model"], {}
    prefill, plain = Engine(model, task["prefill"], ranks=2), Engine(model, task["plain_prefill"])
    for ranks in (1, 2):
        decode = Engine(model, beside_hisparse(task["decode"]), ranks)
        prompt, longer, lost, other = new_prompt(300), new_prompt(100), new_prompt(300), new_prompt(300)
        saw = seen[ranks] = {"host_pools": decode.ranks.host_pools}
        saw["handoff"] = decode.generate(prompt, 80, prefill.prefill(prompt))
        ours = [connector.sub_connectors[1] for connector, *_ in decode.ranks.workers]
        saw["pages_taken"] = [each.get_kv_connector_stats().data["take_pages"] for each in ours]
        saw["next_turn"] = decode.generate(prompt + longer, 4, prefill.prefill(prompt + longer))
        ticket = prefill.prefill(lost)
        ticket["kvrouterd_handoff"]["id"] = ticket["kvrouterd_handoff"]["id"][:33] + "0" * 32
        saw["lost_handoff"] = decode.generate(lost, 4, ticket)
        saw["plain_prefill"] = decode.generate(other, 4, plain.prefill(other))
        decode.core.shutdown()
    for engine in (prefill, plain):
        engine.core.shutdown()
    try:
        Engine(model, beside_hisparse(task["decode"], "kv_both"))
    except ValueError as error:
        seen["refusal"] = str(error)
    return seen


if __name__ == "__main__":
    current_platform.get_hisparse_backend_cls = lambda: "__main__.Backend"
    current_platform.check_and_update_config = lambda config: None
    hisparse_connector.HiSparseConnectorWorker = HiSparseWorker
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
