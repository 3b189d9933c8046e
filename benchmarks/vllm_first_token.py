"""First-token times and throughput of `vllm serve`: with kvrouterd, with LMCache, and with no connector.

benchmarks/connectors/setup.sh
.venv/bin/python -m benchmarks.vllm_first_token   # as root, for a network namespace of its own
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.connectors import measures
from benchmarks.connectors.systems import SYSTEMS, Setup, System
from kvrouterd.cli.main import DEMO_MODEL
from tests.engines import vllm_support as vllm

# LMCache's default. Every prompt is whole chunks and one token, so all systems reuse the same tokens.
CHUNK_TOKENS = 256
BATCH_PROMPTS, BATCH_OUTPUT_TOKENS = 8, 16
# 71% of the KV of SmolLM2-135M for a fraction of its arithmetic, so that a connector's cost shows.
LIGHT_MODEL = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
ISOLATE = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ISOLATED = "KVROUTERD_BENCHMARK_IS_ISOLATED"

Times = dict[str, dict[str, list[float]]]
"""By case and system, the seconds of each round."""


@contextmanager
def running(arguments: argparse.Namespace) -> Iterator[tuple[dict[str, System], int]]:
    """Yields the systems, and the bytes of KV for a token."""
    from transformers import AutoConfig

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        is_light = arguments.model == "light"
        model = str(vllm.tiny_model(folder, "llama", **LIGHT_MODEL)) if is_light else arguments.model
        setup = Setup(folder, model, arguments.vllm, arguments.page_tokens)
        names = dict.fromkeys(["none", *arguments.systems])
        systems = {name: stack.enter_context(SYSTEMS[name](setup)) for name in names}
        for system in systems.values():
            system.wait_ready()
        config = AutoConfig.from_pretrained(model, local_files_only=True)
        # K and V, in float32.
        yield systems, 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def interleave(
    systems: dict[str, System], rounds: int, new_measure: Callable[[], Callable[[System], measures.Samples]]
) -> Times:
    """A round gives all systems the same prompts, in a random order. The first round only warms up."""
    times: Times = defaultdict(lambda: defaultdict(list))
    for number in range(1 + rounds):
        measure = new_measure()
        samples = {name: measure(systems[name]) for name in random.sample(list(systems), len(systems))}
        _, expected = next(iter(samples["none"].values()))
        for name in systems:
            for case, (elapsed_s, answer) in samples[name].items():
                assert not answer or answer.is_like(expected), f"{name}, {case}: {answer} is not {expected}"
                if number:
                    times[case][name].append(elapsed_s)
    return times


def with_interval(values: np.ndarray) -> str:
    """Their median, and its 95% interval by resampling."""
    resamples = np.random.default_rng(0).choice(values, (10_000, len(values)))
    low, high = np.percentile(np.median(resamples, axis=1), [2.5, 97.5])
    return f"{np.median(values):+7.1f} ({low:+.1f} to {high:+.1f})"


def report(times: Times) -> None:
    for case, by_system in times.items():
        print(
            f"{case:24} {'median ms (quartiles)':30} ms more than kvrouterd in the same round (95% interval)"
        )
        for name, seconds in by_system.items():
            low, median, high = 1000 * np.percentile(seconds, [25, 50, 75])
            line = f"  {name:22} {median:7.1f} ({low:.1f} to {high:.1f})"
            if name != "kvrouterd" and "kvrouterd" in by_system:
                line = f"{line:55} {with_interval(1000 * np.subtract(seconds, by_system['kvrouterd']))}"
            print(line, flush=True)


def report_throughput(by_system: dict[str, list[float]]) -> None:
    print("throughput, % more than with no connector in the same round (95% interval)")
    for name, seconds in by_system.items():
        if name != "none":
            print(
                f"  {name:22} {with_interval(100 * (np.divide(by_system['none'], seconds) - 1))}", flush=True
            )


def compare(systems: dict[str, System], token_bytes: int, arguments: argparse.Namespace) -> None:
    tokens = max(1, arguments.tokens // CHUNK_TOKENS) * CHUNK_TOKENS + 1
    kv_bytes = (tokens - 1) * token_bytes

    def new_prompt() -> Callable[[System], measures.Samples]:
        return partial(measures.first_tokens, prompt=vllm.new_prompt(tokens), kv_bytes=kv_bytes)

    def new_batch() -> Callable[[System], measures.Samples]:
        prompts = [vllm.new_prompt(CHUNK_TOKENS + 1) for _ in range(BATCH_PROMPTS)]
        return partial(measures.batch, prompts=prompts, output_tokens=BATCH_OUTPUT_TOKENS)

    print(f"{arguments.model}: {tokens} tokens, {kv_bytes / 1e6:.0f} MB of KV, {arguments.rounds} rounds")
    report(interleave(systems, arguments.rounds, new_prompt))
    batch = (
        f"{BATCH_PROMPTS} prompts at once, each {CHUNK_TOKENS + 1} tokens in and {BATCH_OUTPUT_TOKENS} out"
    )
    print(f"{batch}, {arguments.batch_rounds} rounds")
    times = interleave(systems, arguments.batch_rounds, new_batch)
    report(times)
    report_throughput(times[measures.BATCH])


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEMO_MODEL, help="a hub id, or 'light' for a small random Llama")
    parser.add_argument("--vllm", default="0.33.0", help="its version; LMCache does not start in 0.35.0")
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        default=["kvrouterd", "lmcache-engine-driven", "lmcache-server-driven"],
    )
    parser.add_argument("--tokens", type=int, default=1025, help="rounded down to whole chunks, plus one")
    parser.add_argument("--page-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batch-rounds", type=int, default=5)
    return parser.parse_args(words)


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    if ISOLATED not in os.environ:
        if arguments.model != "light":
            vllm.download(arguments.model)
        # There, nothing can listen beyond loopback, and loopback's counters count only this run.
        os.execvpe(ISOLATE[0], [*ISOLATE, sys.executable, *sys.orig_argv[1:]], os.environ | {ISOLATED: "1"})
    # The engines and daemons are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running(arguments) as (systems, token_bytes):
        compare(systems, token_bytes, arguments)


if __name__ == "__main__":
    main()
