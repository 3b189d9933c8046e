import json

from kvrouterd.cli.cluster import free_address
from tests.support import command, moved, pool_pages


def test_bench_measures_a_given_pair_and_leaves_nothing(fleet):
    pair = "--node", fleet.a.address, "--peer", fleet.b.listen
    report = json.loads(command("bench", *pair, "--tokens", 64, "--repeats", 1, "--json").output)
    assert (
        report["bytes"] == 4 * 1_835_008 and report["transport"] == "tcp/lo" and report["remote_gb_per_s"] > 0
    )
    assert moved(fleet.b, "source_write") == 3 * report["bytes"] + 100 * 1_835_008
    assert pool_pages(fleet.a, "host") == pool_pages(fleet.b, "host") == 0

    absent = command("bench", "--node", fleet.a.address, "--peer", address := free_address(), "--tokens", 64)
    assert absent.exit_code == 1 and f"node {address}" in absent.output
