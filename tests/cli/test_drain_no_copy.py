import json

import pytest

from tests.support import Engine, command, moved


def test_it_drains_the_node_and_hands_nothing_over(fleet, connect):
    Engine(connect(fleet.a), 4).publish(4)
    for was_drained in (False, True):
        done = command("drain", "--no-copy", "--json", "--node", fleet.a.address)
        assert (done.exit_code, json.loads(done.stdout)) == (0, {"was_drained": was_drained})
    assert (fleet.a.metric("kvrouterd_drained"), moved(fleet.a, "source_write")) == (1, 0)


@pytest.mark.parametrize("flag", ["--keep-serving", "--max-size=1GiB"])
def test_flags_that_ask_for_copies_are_refused(tmp_path, flag):
    done = command("drain", "--no-copy", flag, "--node", f"unix:{tmp_path}/node.sock")
    assert done.exit_code == 2 and "--no-copy" in done.output
