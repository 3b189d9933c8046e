"""Runs in SGLang's environment: the connectors on real pool classes whose models need a GPU.

usage: sglang_pools.py WRITER_ADDRESS READER_ADDRESS
"""

import sys
import time
import uuid
from types import SimpleNamespace

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MambaPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.linker_factory import create_unified_cache_linker
from sglang.srt.runtime_context import get_context, get_memory

from kvrouterd_client import page_hashes

PAGE = 64
COMMON = {"size": 8 * PAGE, "page_size": PAGE, "layer_num": 3, "device": "cpu", "enable_memory_saver": False}
OPTIONS = [{"address": address, "revision": "1", "lookup_timeout": 5} for address in sys.argv[1:]]


def new_keys(pages):
    return [page_hash.hex() for page_hash in page_hashes(range(pages), 1, salt=uuid.uuid4().bytes)]


def indices(pages, span=PAGE):
    return (torch.tensor(pages)[:, None] * span + torch.arange(span)).flatten()


def wait_for(condition):
    deadline_s = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def host_pools(is_mla, layout, dtype):
    if is_mla:
        device = MLATokenToKVPool(dtype=dtype, kv_lora_rank=32, qk_rope_head_dim=16, **COMMON)
    else:
        device = MHATokenToKVPool(dtype=dtype, head_num=2, head_dim=16, **COMMON)
    with get_memory().override(hicache_mem_layout=layout):
        kv = assembler.build_kv_host_pool(kv_pool=device, page_size=PAGE)
    sizes = {"intermediate_size": 32, "n_groups": 1, "num_heads": 2, "head_dim": 16, "state_size": 8}
    shape = Mamba2StateShape.create(tp_world_size=1, conv_kernel=4, **sizes)
    states = MambaPool(
        size=4,
        spec_state_size=0,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 1]),
        mamba_layer_ids=[0, 1],
        device="cpu",
    )
    (info,) = states.get_device_pool_infos()
    return kv, MambaPoolHost(info.buffer_info, 2, 0, device_capacity=4, layout="page_first")


def backend(options, is_mla, layout, dtype):
    names = {"module_path": "kvrouterd_client.connectors.sglang.hicache", "class_name": "KvrouterdStorage"}
    config = HiCacheStorageConfig(
        *(0, 1) * 3,
        is_mla_model=is_mla,
        enable_storage_metrics=True,
        is_page_first_layout=layout == "page_first",
        model_name="test",
        extra_config={"backend_name": "kvrouterd", "interface_v1": 1, **names, **options},
    )
    kv, states = host_pools(is_mla, layout, dtype)
    storage = StorageBackendFactory.create_backend("dynamic", config, kv)
    storage.register_mem_pool_host(kv)
    storage.register_mem_host_pool_v2(states, PoolName.MAMBA)
    return storage, kv, states


def fill(pool, index):
    page = pool.get_data_page(index).clone()
    page.view(torch.uint8).random_(1, 100)
    pool.set_from_flat_data_page(index, page)
    return page


def check_host_pools(is_mla, layout, dtype=torch.bfloat16):
    (writer, kv, states), (reader, other_kv, other_states) = (
        backend(each, is_mla, layout, dtype) for each in OPTIONS
    )
    keys, pages, state = new_keys(4), [fill(kv, page * PAGE) for page in (5, 1, 2)], fill(states, 3)
    bystander = fill(other_kv, PAGE)

    def mamba(key, slot=None):
        slots = None if slot is None else torch.tensor([slot])
        return [PoolTransfer(PoolName.MAMBA, slots, keys=[key], hit_policy=PoolHitPolicy.TRAILING_PAGES)]

    assert writer.batch_set_v1(keys[:3], indices([5, 1, 2])) == [True] * 3
    assert writer.batch_set_v2(mamba(keys[1], 3)) == {"mamba": [True]}
    wait_for(lambda: reader.batch_exists(keys) == 3)
    wait_for(lambda: reader.batch_exists_v2(keys, mamba("unknown")).restorable_prefix_pages == [2])
    assert reader.batch_get_v1(keys, indices([0, 7, 2, 4])) == [True, True, True, False]
    assert reader.batch_get_v2(mamba(keys[1], 1)) == {"mamba": [True]}
    assert reader.batch_get_v2(mamba(keys[2], 2)) == {"mamba": [False]}
    for page, expected in zip((0, 7, 2, 1), [*pages, bystander], strict=True):
        assert torch.equal(other_kv.get_data_page(page * PAGE), expected)
    assert torch.equal(other_states.get_data_page(1), state)
    assert reader.get_stats().prefetch_pgs == [3, 1]
    writer.close()
    reader.close()


def check_draft_host_pool():
    settings = False, "page_first", torch.bfloat16
    (writer, *_), (reader, *_) = (backend(each, *settings) for each in OPTIONS)
    draft, other, keys = host_pools(*settings)[0], host_pools(*settings)[0], new_keys(1)
    writer.register_mem_host_pool_v2(draft, PoolName.DRAFT)
    reader.register_mem_host_pool_v2(other, PoolName.DRAFT)
    page, transfers = fill(draft, PAGE), [PoolTransfer(PoolName.DRAFT, indices([1]), keys=keys)]
    assert writer.batch_set_v2(transfers) == {"draft": [True]}
    wait_for(lambda: reader.batch_get_v2(transfers) == {"draft": [True]})
    assert torch.equal(other.get_data_page(PAGE), page)
    # The target's pool has the same shape, and must not get the draft's page.
    assert reader.batch_exists(keys) == 0
    writer.close()
    reader.close()


def linker(options, pool=None, **settings):
    sizes = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "kv_cache_dim": 48, "index_head_dim": 128}
    pool = pool or DSATokenToKVPool(dtype=torch.bfloat16, **sizes, **COMMON)
    params = SimpleNamespace(
        token_to_kv_pool_allocator=SimpleNamespace(get_kvcache=lambda: pool),
        page_size=PAGE,
        pp_size=1,
        attn_cp_size=1,
        attn_tp_cache_group=None,
        tp_cache_group=None,
        mtp_draft_device_pools=(),
        sidecar_draft_device_pools=(),
    )
    vars(params).update(settings)
    config = {
        "linker": "KvrouterdLinker",
        "linker_module_path": "kvrouterd_client.connectors.sglang.linker",
        "linker_extra_config": options,
    }
    made = create_unified_cache_linker(
        None, params, backend="dynamic", config=config, components={ComponentType.FULL}
    )
    pool.register_layer_transfer_counter(made.layer_done_counter)
    return made, pool


def check_linker_refusals():
    pool = MHATokenToKVPool(dtype=torch.float32, head_num=2, head_dim=16, **COMMON)
    for flag, settings in (
        ("--pp-size", {"pp_size": 2}),
        ("--attn-cp-size", {"attn_cp_size": 2}),
        ("--speculative-algorithm", {"mtp_draft_device_pools": (pool,)}),
    ):
        try:
            linker(OPTIONS[0], pool, **settings)
        except ValueError as error:
            assert "kvrouterd" in str(error) and flag in str(error), error
        else:
            raise AssertionError(f"{flag} was accepted")


def check_fp8_linker():
    (writer, pool), (reader, other) = (
        linker(each, MHATokenToKVPool(dtype=torch.float8_e4m3fn, head_num=2, head_dim=16, **COMMON))
        for each in OPTIONS
    )
    stored, loaded = (
        [buffer.view(torch.uint8) for buffer in (*each.k_buffer, *each.v_buffer)] for each in (pool, other)
    )
    for buffer in stored:
        buffer.random_(1, 100)
    transfers = [PoolTransfer(PoolName.KV, device_indices=indices([4, 1]), keys=new_keys(2))]
    assert writer.offload(transfers)
    wait_for(lambda: reader.lookup("request", transfers) == [1, 2])
    assert reader.load("request", transfers)
    for ours, theirs in zip(loaded, stored, strict=True):
        assert torch.equal(ours[indices([4, 1])], theirs[indices([4, 1])])
    writer.close()
    reader.close()


def check_sparse_linker():
    (writer, pool), (reader, other) = (linker(each | {"layerwise": True}) for each in OPTIONS)
    for buffer in (*pool.kv_buffer, *pool.index_k_with_scale_buffer):
        buffer.view(torch.uint8).random_(1, 100)
    keys = new_keys(3)

    def transfers(pages=None):
        return [PoolTransfer(PoolName.KV, device_indices=pages and indices(pages), keys=keys)]

    assert writer.offload(transfers([4, 1, 2]))
    wait_for(writer.num_completed_offloads)
    assert writer.pop_completed_offload()
    wait_for(lambda: reader.lookup("request", transfers()) == [1, 2, 3])
    assert reader.load("dropped", transfers([1, 2, 4])) and reader.cancel_queued_load("dropped")
    # The test kills the writer's node here. What was promised has been claimed, so it still loads.
    input("promised\n")
    assert reader.load("request", transfers([7, 3, 5]))
    batch = reader.start_layer_wise_loading()
    reader.layer_done_counter.set_consumer(batch)
    for layer in range(3):
        assert torch.equal(
            other.get_key_buffer(layer)[indices([7, 3, 5])], pool.kv_buffer[layer][indices([4, 1, 2])]
        )
        index = other.index_k_with_scale_buffer[layer]
        assert torch.equal(index[[7, 3, 5]], pool.index_k_with_scale_buffer[layer][[4, 1, 2]])
        assert not index[[1, 2, 4]].any()
    assert reader.finish_layer_wise_loading(batch)

    plain, third = linker(OPTIONS[1])
    assert plain.load("request", transfers([2, 6, 1]))
    for buffers in ("kv_buffer", "index_k_with_scale_buffer"):
        span = PAGE if buffers == "kv_buffer" else 1
        for loaded, stored in zip(getattr(third, buffers), getattr(pool, buffers), strict=True):
            assert torch.equal(loaded[indices([2, 6, 1], span)], stored[indices([4, 1, 2], span)])
    assert plain.finish_layer_wise_loading(plain.start_layer_wise_loading())

    keys[:] = new_keys(3)
    assert not plain.load("missing", transfers([1, 2, 4]))
    plain.close()
    assert reader.load("never promised", transfers([1, 2, 4]))
    assert not reader.finish_layer_wise_loading(reader.start_layer_wise_loading())
    assert writer.offload(transfers([4, 1, 2]))
    wait_for(writer.num_completed_offloads)
    assert not writer.pop_completed_offload()
    writer.close()
    reader.close()


with get_context().override_server_args(device="cpu", hicache_ratio=2.0):
    for layout in ("layer_first", "page_first", "page_first_direct"):
        check_host_pools(False, layout)
        check_host_pools(True, layout)
    check_host_pools(False, "page_first", torch.float8_e4m3fn)
    check_draft_host_pool()
    check_linker_refusals()
    check_fp8_linker()
    check_sparse_linker()
