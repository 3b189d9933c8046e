import gzip
import json
import random
from collections import OrderedDict
from itertools import count, takewhile

import pytest
from click.testing import CliRunner

from kvrouterd.cli.main import cli


def conversations():
    """Forty chats that grow by turns, all from one system prompt."""
    chooser, ids, chats = random.Random(0), count(1), [[0] for _ in range(40)]
    for turn in range(400):
        chat = chooser.choice(chats)
        chat += [next(ids) for _ in range(chooser.randint(1, 4))]
        yield {
            "timestamp": 300 * turn,
            "input_length": 512 * len(chat),
            "output_length": 1,
            "hash_ids": list(chat),
        }


TEXT = "".join(json.dumps(request) + "\n" for request in conversations())


@pytest.fixture
def replay(tmp_path):
    def run(*flags, content=None, pages="150"):
        (tmp_path / "trace").write_bytes(TEXT.encode() if content is None else content)
        return CliRunner().invoke(cli, ["replay", str(tmp_path / "trace"), "--pages-per-node", pages, *flags])

    return run


def test_isolated_nodes_agree_with_a_plain_lru(replay):
    caches, hits, pages = [OrderedDict() for _ in range(4)], 0, 0
    for number, request in enumerate(conversations()):
        cache, ids = caches[number % 4], request["hash_ids"]
        hits, pages = hits + len(list(takewhile(cache.__contains__, ids))), pages + len(ids)
        for page in reversed(ids):
            cache[page] = cache.pop(page, None)
        while len(cache) > 150:
            cache.popitem(last=False)
    report = json.loads(replay("--json").stdout)
    assert (report["pages"], report["isolated_hit_rate"]) == (pages, hits / pages)
    assert report["hit_rate"] > 1.5 * report["isolated_hit_rate"]


def test_with_room_for_everything_only_first_uses_miss(replay):
    ids = [page for request in conversations() for page in request["hash_ids"]]
    assert json.loads(replay("--json", pages="5000").stdout)["hit_rate"] == pytest.approx(
        1 - len(set(ids)) / len(ids)
    )


def test_a_disk_gives_the_hits_of_as_much_more_memory(replay):
    memory = json.loads(replay("--json", pages="5000").stdout)
    disk = json.loads(replay("--json", "--disk-pages-per-node", "5000", pages="100").stdout)
    assert disk["hit_rate"] == memory["hit_rate"]
    assert disk["pages_from_disk"] > memory["pages_from_disk"] == 0


def test_an_object_store_keeps_only_pages_that_were_reused(replay):
    none, store, everything = (
        json.loads(replay("--json", "--object-store-pages", stored, pages=pages).stdout)
        for stored, pages in (("0", "100"), ("5000", "100"), ("0", "5000"))
    )
    assert none["hit_rate"] < store["hit_rate"] < everything["hit_rate"]
    hits = store["local_pages"] + store["transferred_pages"] + store["pages_from_object_store"]
    assert store["pages_from_object_store"] and hits / store["pages"] == store["hit_rate"]
    assert "object" in replay("--object-store-pages", "5000", "--disk-pages-per-node", "9").stdout


def test_cache_aware_routing_moves_less_and_stays_balanced(replay):
    plain, aware = (
        json.loads(replay("--json", "--routing", name, pages="300").stdout)
        for name in ("round-robin", "cache-aware")
    )
    assert aware["hit_rate"] > plain["hit_rate"] - 0.01
    assert aware["transferred_pages"] < plain["transferred_pages"] / 2
    assert aware["max_over_mean_load"] < 1.3


def test_a_sweep_prints_a_table_and_draws_a_curve(replay, tmp_path):
    output = replay("--plot", str(tmp_path / "curve.png"), pages="10,2000").stdout
    assert "2,000" in output and "1.00x mean" in output
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\n \n").encode("utf-16"),
    ],
)
def test_files_read_the_same_however_they_were_saved(replay, save):
    text = TEXT[: TEXT.index("\n", 5000)]
    assert json.loads(replay("--json", content=save(text)).stdout) == json.loads(
        replay("--json", content=text.encode()).stdout
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ('{"timestamp": 1, "hash_ids": ["a"]}', "hash_ids"),
        ('{"hash_ids": [1]}', "timestamp"),
    ],
)
def test_a_bad_line_is_named_by_number(replay, line, cause):
    result = replay(content=f"{TEXT}\n{line}".encode())
    assert result.exit_code == 1 and "line 402: " in result.stderr and cause in result.stderr
