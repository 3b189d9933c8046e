"""One rank of test_ranks.py, in a process of its own."""

import json
import sys

import numpy as np
import torch
import torch.distributed as dist

from kvrouterd_client import Client, Group, page_hashes
from kvrouterd_client.distributed import SplitLoad, agree

RANKS, PAGES, LAYERS = 3, 10, 4
KV = torch.arange(LAYERS * PAGES * 4 * 7, dtype=torch.float32).reshape(LAYERS, PAGES, 4, 7)


def register(client, kv, shard=(0, 1)):
    layers = [{"nope": layer[..., :5], "rope": layer[..., 5:]} for layer in kv]
    return client.register(model="ranks", page_tokens=4, groups=[Group(layers, replicated=True)], shard=shard)


def hashes(salt):
    return page_hashes(range(4 * PAGES), 4, salt.encode())


def split_load(client, rank, salt, pages):
    landed, slots = torch.zeros_like(KV), np.random.default_rng(rank).permutation(PAGES)[:pages]
    gathers, all_gather = [], dist.all_gather
    dist.all_gather = lambda *arguments, **options: gathers.append(all_gather(*arguments, **options))
    load = SplitLoad(register(client, landed, (rank, RANKS)), hashes(salt)[:pages], [slots], timeout=60)
    valid = [load.wait_layer(layer) for layer in range(LAYERS)]
    result, dist.all_gather = load.result(), all_gather
    equal = torch.equal(landed[:, slots[: result.pages]], KV[:, : result.pages])
    return {
        "valid": valid,
        "pages": result.pages,
        "status": result.status,
        "equal": equal,
        "gathers": len(gathers),
    }


def handoffs(client, rank, salt):
    landed = torch.zeros_like(KV)
    cache = register(client, landed, (rank, RANKS))
    takes = {
        "good": cache.take(f"{salt} good", [[0, 1]], tokens=7),
        "bad version": cache.take(f"{salt} bad version", [[2, 3]], tokens=7, metadata_version=int(rank == 1)),
        "no slots": None if rank == 2 else cache.take(f"{salt} no slots", [[4, 5]], tokens=7),
        "not offered": cache.take(f"{salt} not offered", [[6, 7]], tokens=7, timeout=600),
    }
    assert agree({"one rank's": None} if rank == 1 else {}) == {}
    outcomes = {}
    for _ in range(50_000):
        if len(takes) == 1:
            break
        for request_id, result in agree(takes).items():
            del takes[request_id]
            outcomes[request_id] = [result.status, result.detail.partition(";")[0]]
    return outcomes | {"equal": torch.equal(landed[:, :2], KV[:, :2])}


if __name__ == "__main__":
    rendezvous, rank, address, salt = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    with Client(address) as client:
        report = {
            "whole": split_load(client, rank, salt, PAGES),
            "fewer pages than ranks": split_load(client, rank, salt, 2),
            "short": split_load(client, rank, f"{salt} short", PAGES),
            "handoffs": handoffs(client, rank, salt),
        }
    print(json.dumps(report))
    dist.destroy_process_group()
