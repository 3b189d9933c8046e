"""Runs in vLLM's environment: an engine with the tier and typed hints, then more tiers from the factory.

It reads its task as JSON from the first argument, and writes what it saw to the file named by the second.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from vllm import LLM, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import hash_block_tokens
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.kv_offload.base import ReqContext, ScheduleEndContext, make_offload_key
from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

from kvrouterd_client.connectors._core_keys import to_router


def payload_for(prompt, source):
    hashes = [None]
    for end in range(32, len(prompt) + 1, 32):
        hashes.append(hash_block_tokens(sha256, hashes[-1], prompt[end - 32 : end], None))
    return {"source_control_endpoint": f"tcp://{source}", "block_hashes": to_router(hashes[1:], "vllm")}


def as_dynamo_sends(key, payload):
    """Its `extra_args`. Under the earlier key there is no envelope. An envelope may hold other actions."""
    actions = [
        {"action_id": "a1", "action_type": "kv.other", "action_version": "1.0", "payload": {}},
        {"action_id": "a2", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload},
    ]
    envelope = {"protocol_version": "0.1", "message_id": "request", "actions": actions}
    return {"kv_transfer_params": {key: envelope if key == "kv_hint" else payload}}


def generate(engine, prompt, hints=None, extra_args=None):
    options = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, extra_args=extra_args)
    engine.add_request(os.urandom(8).hex(), {"prompt_token_ids": prompt}, options, kv_hints=hints)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return {"tokens": list(outputs[-1].outputs[0].token_ids), "cached_tokens": outputs[-1].num_cached_tokens}


def poll(tier):
    deadline_s, finished = time.monotonic() + 20, list(tier.get_finished_jobs())
    while tier.has_pending_work() and time.monotonic() < deadline_s:
        time.sleep(0.005)
        finished += tier.get_finished_jobs()
    return finished


def look_up(tier, keys, context):
    first = [tier.lookup(key, context).name for key in keys]
    tier.on_schedule_end(ScheduleEndContext((), ()))
    poll(tier)
    return [first, [tier.lookup(key, context).name for key in keys]]


def drive_tier(entry, spec):
    rows, context = np.random.default_rng(0).integers(0, 100, (8, 4096), np.int8), ReqContext("request")
    tier = SecondaryTierFactory.create_secondary_tier(entry, memoryview(rows), spec)
    keys, seen = [make_offload_key(os.urandom(32), 0) for _ in range(4)], {"detector": repr(tier.bp_detector)}
    tier.on_new_request(context)
    tier.submit_store(TransferJob(1, [keys[0], keys[1], keys[3]], np.array([0, 1, 3]), False, context))
    seen["stored"] = [job.success for job in poll(tier)]
    seen["lookups"] = look_up(tier, keys, context)
    tier.submit_load(TransferJob(2, keys, np.arange(4, 8), True, context))
    (job,) = poll(tier)
    seen["partial_load"] = [job.success, job.successful_keys == keys[:2], np.array_equal(rows[4:6], rows[:2])]
    seen["after_failure"] = tier.lookup(keys[3], context).name
    tier.drain_jobs()
    seen["after_reset"] = look_up(tier, keys[:1], context)[1]
    tier.shutdown()
    return seen


def main(task):
    llm = LLM(
        task["model"],
        dtype="float32",
        enforce_eager=True,
        max_model_len=2048,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.05,
        block_size=32,
        skip_tokenizer_init=True,
        kv_transfer_config=task["config"],
    )
    engine, prompts, unhinted = llm.llm_engine, task["prompts"], task["prompts"]["none"]
    payloads = {name: payload_for(prompt, task["source"]) for name, prompt in prompts.items()}
    typed = KvHintsEnvelope("0.1", "message", [KvHintAction("fetch", "kv.fetch", "1.0", payloads["typed"])])
    seen = {
        "hinted": generate(engine, prompts["typed"], typed),
        "from_dynamo": {
            key: generate(engine, prompts[key], extra_args=as_dynamo_sends(key, payloads[key]))
            for key in ("kv_hint", "router_hint")
        },
        "unhinted": generate(engine, unhinted),
    }
    core = engine.engine_core.engine_core
    manager = core.scheduler.connector.connector_scheduler.manager
    (tier,) = manager.secondary_tiers
    # Stands in for a node that sheds stores, which takes a race between large loads and stores.
    type(tier._registrations.client).backpressure = True
    generate(engine, unhinted[::-1])
    while core.scheduler.has_requests():
        core.step_fn()
    seen["under_pressure"] = tier.bp_detector.stats["consecutive_store_failures"] > 0
    type(tier._registrations.client).backpressure = False
    (entry,) = task["config"]["kv_connector_extra_config"]["secondary_tiers"]
    plain = {name: value for name, value in entry.items() if name != "backpressure"}
    seen["factory"] = [drive_tier(each, tier._offloading_spec) for each in (entry, plain)]
    engine.engine_core.shutdown()
    return seen


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
