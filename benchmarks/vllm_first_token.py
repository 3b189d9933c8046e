"""First-token times of `vllm serve` with the connector: cold, from the local node, and from a remote one.

scripts/engines/install_vllm.sh FOLDER 0.35.0
KVROUTERD_TEST_VLLM=FOLDER/venv python -m benchmarks.vllm_first_token
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager

from kvrouterd.cli.cluster import Cluster
from kvrouterd.cli.main import DEMO_MODEL
from tests.engines import vllm_support as vllm
from tests.support import moved


@contextmanager
def two_engines(page_tokens):
    model, flags = vllm.download(DEMO_MODEL), ("--block-size", str(page_tokens))
    with tempfile.TemporaryDirectory() as folder, Cluster(512 << 20) as cluster:
        a, b = vllm.start_nodes(cluster, 2)
        with (
            vllm.Server(folder, model, vllm.connector(a), *flags, threads=2, in_process=True) as first,
            vllm.Server(folder, model, vllm.connector(b), *flags, threads=2, in_process=True) as second,
        ):
            warm_up = vllm.new_prompt(2 * page_tokens + 1)
            vllm.share(first.wait_ready(), a, warm_up)
            second.wait_ready().complete(warm_up)
            yield a, b, first, second


def first_token(server, prompt):
    """Seconds from sending a streaming request to its first token, and that token."""
    started_s = time.perf_counter()
    with server.open("/v1/completions", server.body(prompt, 1, stream=True)) as response:
        line = response.readline()
        elapsed_s = time.perf_counter() - started_s
        response.read()
    return elapsed_s, json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]


def measure(engines, tokens, rounds):
    a, b, first, second = engines
    times_s = defaultdict(list)
    for _ in range(rounds):
        prompt, seen = vllm.new_prompt(tokens), {}
        local, remote = vllm.rise_of(moved, a, "local_deliver"), vllm.rise_of(moved, b, "remote_deliver")
        seen["cold"] = first_token(first, prompt)
        first.forget()
        seen["local node"] = first_token(first, prompt)
        seen["vLLM's own cache"] = first_token(first, prompt)
        first.forget()
        vllm.wait_for_router(a)
        seen["remote node"] = first_token(second, prompt)
        second.forget()
        assert local() == remote() > 0, "the pages did not come from the nodes"
        for source, (elapsed_s, token) in seen.items():
            assert token == seen["cold"][1], f"the token from {source} differs"
            times_s[source].append(elapsed_s)
    print(f"{tokens} tokens, {remote() / 1e6:.0f} MB of KV, median and range of {rounds}")
    for source, each in times_s.items():
        median_s = statistics.median(each)
        speedup = statistics.median(times_s["cold"]) / median_s
        print(f"{source:18} {median_s:6.3f} s  ({min(each):.3f} to {max(each):.3f})  {speedup:5.1f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=1500)
    parser.add_argument("--page-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with two_engines(arguments.page_tokens) as started:
        measure(started, arguments.tokens, arguments.rounds)
