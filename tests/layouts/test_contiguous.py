"""How pages leave their owner: as one run, as one span across gaps, or packed."""

import pytest

from tests.support import MIB, Engine, new_hashes, summary


@pytest.mark.parametrize("span_gaps", [False, True])
def test_runs_spans_and_gaps(connect, cluster, fleet, span_gaps):
    owner, node = (
        cluster.node(8 * MIB, fleet.router),
        cluster.node(32 * MIB, fleet.router, *["--span-gaps"] * span_gaps),
    )
    cluster.wait_ready()
    writer, stranger = Engine(connect(owner), 8), Engine(connect(owner), 8, tenant="other")

    def forms_of_a_load(gap_filler):
        hashes, reader = new_hashes(8), Engine(connect(node), 16)
        for page in range(8):
            assert summary(writer.store(hashes[: page + 1], first=page)) == (1, "ok")
            if gap_filler:
                gap_filler.publish(1)
        before, untouched = dict(counts()), reader.kv[:, 8:].copy()
        reader.wait_for(hashes)
        for _ in ("from the owner", "from what was kept"):
            reader.kv[:, :8] = 0
            assert summary(reader.load(hashes, keep=True)) == (8, "ok")
            assert reader.has_pages_of(writer, 8) and (reader.kv[:, 8:] == untouched).all()
        return {form: count - before[form] for form, count in counts() if count > before[form]}

    def counts():
        return [(labels["form"], count) for labels, count in owner.samples("kvrouterd_source_messages_total")]

    assert forms_of_a_load(None) == {"run": 1}
    assert forms_of_a_load(writer) == {"span" if span_gaps else "packed": 1}
    assert forms_of_a_load(stranger) == {"packed": 1}
    assert (
        node.metric("kvrouterd_pool_pages") * 64 * 1024
        == node.metric("kvrouterd_pool_used_bytes")
        == 24 * 64 * 1024
    )
