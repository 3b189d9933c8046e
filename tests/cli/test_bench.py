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


def test_bench_names_a_peer_that_is_its_own_node_or_a_router(fleet):
    for peer, cause in (
        (fleet.a.listen.replace("127.0.0.1", "localhost"), "own node"),
        (fleet.router.listen, "address of a router"),
    ):
        result = command("bench", "--node", fleet.a.address, "--peer", peer, "--tokens", 64, "--repeats", 1)
        assert result.exit_code and cause in result.output
