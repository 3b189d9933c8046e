"""The gateway beside vllm-router, smg and round-robin, on a Mooncake trace. Run setup.sh first."""

import argparse
import gc
import signal
import time

import numpy as np
import uvloop
from callers import on_schedule, one_by_one
from chats import MODEL, TRACE_BLOCK_TOKENS, Vocabulary, next_turn, read_chats
from engines import Specification
from systems import System, cpu_s, running

# To fit two cores, a trace block has this many tokens in the replay.
BLOCK_TOKENS = 32
# An engine, at the trace's own scale.
OUTPUT_TOKEN_S = 0.025

# smg polls the engines' load every 10 s by default. This is as near as it gets on the faster clock.
SMG_FLAGS = "--load-monitor-interval 1"
TUNED_SMG_FLAGS = f"{SMG_FLAGS} --cache-threshold 0.1"
REPLAYED = {
    "round-robin": System("round-robin"),
    "vllm-router": System("vllm-router"),
    "smg": System("smg", SMG_FLAGS),
    "smg, tuned": System("smg", TUNED_SMG_FLAGS),
    "gateway": System("gateway"),
    "smg, tuned, shared cache": System("smg", TUNED_SMG_FLAGS, shares=True),
    "gateway, shared cache": System("gateway", shares=True),
}
TIMED = {
    "vllm-router": REPLAYED["vllm-router"],
    "smg": REPLAYED["smg"],
    "gateway": REPLAYED["gateway"],
    "gateway, --tokenizer": System("gateway", f"--tokenizer {MODEL}"),
}
_WARM_UP_CHATS = 10
_TIMED_CHATS = 100


def replay(options, vocabulary):
    chats = read_chats(options.trace, options.first, options.requests, BLOCK_TOKENS, vocabulary)
    specification = Specification(
        page_tokens=BLOCK_TOKENS,
        cache_pages=options.cache_blocks,
        prefill_token_s=TRACE_BLOCK_TOKENS / BLOCK_TOKENS / options.tokens_per_s / options.clock_speed,
        output_token_s=OUTPUT_TOKEN_S / options.clock_speed,
    )
    print("| router | hit rate | first token, ms: mean | p50 | p99 | machine busy |")
    for name, system in _chosen(REPLAYED, options):
        with running(system, options.engines, specification) as started:
            before = _machine_ticks()
            replies = uvloop.run(on_schedule(started.addresses, chats, options.clock_speed))
            busy, total = _machine_ticks() - before
        first_token_s, prompt_tokens, cached_tokens = np.array(replies).T
        mean_ms, p50_ms, p99_ms = 1000 * np.array(
            [first_token_s.mean(), *np.percentile(first_token_s, [50, 99])]
        )
        print(
            f"| {name} | {cached_tokens.sum() / prompt_tokens.sum():.2%} "
            f"| {mean_ms:.0f} | {p50_ms:.0f} | {p99_ms:,.0f} | {busy / total:.0%} |",
            flush=True,
        )


def overhead(options, vocabulary):
    """At the prompts' full length, one request at a time, with two instant engines."""
    chats = read_chats(
        options.trace, options.first, _WARM_UP_CHATS + _TIMED_CHATS, TRACE_BLOCK_TOKENS, vocabulary
    )
    warm_up, firsts = chats[:_WARM_UP_CHATS], chats[_WARM_UP_CHATS:]
    turns = firsts, [next_turn(chat, seed, vocabulary) for seed, chat in enumerate(firsts)]
    tokens = [len(vocabulary.tokens(chat.messages)) for chat in firsts]
    print(f"Tokens in a first turn: median {np.median(tokens):,.0f}, mean {np.mean(tokens):,.0f}.")
    print(
        "| router | median added ms: first turn; next | mean CPU ms | that of the router daemon and nodes |"
    )
    direct_s, _, _ = _time_turns(System("round-robin"), warm_up, turns)
    for name, system in _chosen(TIMED, options):
        first_token_s, router_s, daemons_s = _time_turns(system, warm_up, turns)
        columns = np.median(first_token_s - direct_s, axis=1), router_s, daemons_s
        cells = (f"{1000 * first_s:.1f}; {1000 * next_s:.1f}" for first_s, next_s in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _time_turns(system, warm_up, turns):
    """By turn: each request's seconds, and the CPU seconds a request of the router and of the daemons."""
    first_token_s, router_s, daemons_s = [], [], []
    with running(system, 2, Specification(page_tokens=64, cache_pages=1 << 15)) as started:
        uvloop.run(one_by_one(started.addresses, warm_up))
        for chats in turns:
            router_before_s, daemons_before_s = cpu_s(started.router_pids), cpu_s(started.daemon_pids)
            replies = uvloop.run(one_by_one(started.addresses, chats))
            first_token_s.append([reply.first_token_s for reply in replies])
            router_s.append((cpu_s(started.router_pids) - router_before_s) / len(chats))
            daemons_s.append((cpu_s(started.daemon_pids) - daemons_before_s) / len(chats))
    return np.array(first_token_s), router_s, daemons_s


def _chosen(systems, options):
    for name, system in systems.items():
        if not options.routers or name in options.routers:
            yield name, system._replace(flags=f"{system.flags} {options.flags}")


def _machine_ticks():
    """Those in which any core was busy, and all."""
    with open("/proc/stat") as lines:
        ticks = [int(each) for each in lines.readline().split()[1:9]]
    return np.array([sum(ticks) - ticks[3] - ticks[4], sum(ticks)])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("trace")
    parser.add_argument("--only", choices=["replay", "overhead"])
    parser.add_argument("--routers", nargs="+", choices=list(REPLAYED | TIMED), metavar="NAME")
    parser.add_argument("--flags", default="", help="further flags for each router, to try its settings")
    parser.add_argument("--first", type=int, default=0, help="the trace's first request to use")
    parser.add_argument("--requests", type=int, default=1400, help="how many to replay")
    parser.add_argument("--engines", type=int, default=8, help="how many serve the replay")
    parser.add_argument("--cache-blocks", type=int, default=1024, help="each engine's cache, in trace blocks")
    parser.add_argument("--tokens-per-s", type=float, default=6500, help="its prefill, at the trace's scale")
    parser.add_argument("--clock-speed", type=float, default=15, help="how many times the trace's own")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A collection would pause the callers.
    gc.disable()
    vocabulary = Vocabulary()
    started_s = time.monotonic()
    for part in (replay, overhead):
        if options.only in (None, part.__name__):
            part(options, vocabulary)
    print(f"It took {time.monotonic() - started_s:.0f} s.")


if __name__ == "__main__":
    main()
