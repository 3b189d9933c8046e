"""A worker extension with torch in place of vLLM's fp8 attention kernels, which need an AVX-512 build."""

import torch
from vllm.v1.attention.backends import cpu_attn
from worker_extension import Extension

FP8 = torch.float8_e4m3fn


def write_kv(key, value, key_cache, value_cache, slots, isa, k_scale, v_scale, kv_cache_dtype):
    block_tokens = key_cache.shape[2]
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        quantized = (new[: len(slots)] / scale).to(FP8).view(cache.dtype)
        cache[slots // block_tokens, :, slots % block_tokens] = quantized


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    for index, tokens in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[index : index + 2].tolist()
        blocks = block_table[index, : -(-tokens // key_cache.shape[2])]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :tokens].view(FP8).float() * options[scale]
            for cache, scale in ((key_cache, "k_scale"), (value_cache, "v_scale"))
        )
        mask = torch.ones(stop - start, tokens, dtype=torch.bool).tril(tokens - (stop - start))
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), key, value, mask, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


cpu_attn.ops.cpu_attn_reshape_and_cache = write_kv
cpu_attn.ops.cpu_attention_with_kv_cache = attend
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda *arguments, **options: None
cpu_attn._get_attn_isa = lambda *arguments, **options: "vec"
cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)


class Fp8Extension(Extension):
    """Naming it makes each worker import this module."""
