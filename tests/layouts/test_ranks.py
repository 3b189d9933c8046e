"""Three real gloo ranks, on two nodes."""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack

from tests.layouts.rank import KV, LAYERS, PAGES, RANKS, hashes, register
from tests.support import eventually, moved, summary


def test_the_split_load_and_agreement(connect, fleet, tmp_path):
    salt, writer = uuid.uuid4().hex, register(connect(fleet.a), KV)
    requests = [f"{salt} {name}" for name in ("good", "bad version", "no slots")]
    assert summary(writer.store(hashes(salt), [range(PAGES)])) == (PAGES, "ok")
    assert summary(writer.store(hashes(f"{salt} short")[:6], [range(6)])) == (6, "ok")
    eventually(lambda: register(connect(fleet.b), KV).lookup(hashes(f"{salt} short")).pages == 6)
    before = moved(fleet.a, "source_write")

    with ExitStack() as cleanup:
        processes = []
        for rank, node in enumerate([fleet.b, fleet.c, fleet.c][:RANKS]):
            command = [
                sys.executable,
                "-m",
                "tests.layouts.rank",
                tmp_path / "ranks",
                str(rank),
                node.address,
                salt,
            ]
            processes.append(cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            cleanup.callback(processes[-1].kill)
        # Each page of the three split loads crosses the network once.
        eventually(lambda: moved(fleet.a, "source_write") - before == (PAGES + 2 + 6) * KV[:, 0].nbytes, 120)
        for request_id in requests:
            assert summary(writer.offer(request_id, [[0, 1]], tokens=7)) == (2, "ok")
        reports = [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]

    def loaded(pages, status):
        return {"valid": [pages] * LAYERS, "pages": pages, "status": status, "equal": True, "gathers": LAYERS}

    expected = {
        "whole": loaded(PAGES, "ok"),
        "fewer pages than ranks": loaded(2, "ok"),
        "short": loaded(6, "miss"),
        "handoffs": {
            "good": ["ok", ""],
            "bad version": ["invalid", "rank 1 failed"],
            "no slots": ["invalid", "rank 2 failed"],
            "equal": True,
        },
    }
    assert reports == [expected] * RANKS
    assert [writer.withdraw(request_id).result().status for request_id in requests[1:]] == ["ok", "ok"]
