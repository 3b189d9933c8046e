"""Prefill and decode with HiSparse, on vLLM's own classes and real nodes. HiSparse itself needs a GPU."""

import json
import subprocess

import pytest

from tests.engines.vllm_support import ROOT, connector, environment, program, start_nodes
from tests.support import moved

pytestmark = pytest.mark.engines

MODEL = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "index_topk": 128,
}


def test_a_hisparse_decoder_takes_the_main_kv_into_its_host_pool(cluster, tmp_path):
    a, b = start_nodes(cluster, 2)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    options = {"revision": "1", "lookup_timeout": 10}
    task = {
        "model": str(tmp_path),
        "prefill": connector(a, hisparse=True, **options),
        "plain_prefill": connector(a, **options),
        "decode": connector(b, **options),
    }
    script, result = ROOT / "tests/engines/vllm_cpu/hisparse_engines.py", tmp_path / "result"
    run = subprocess.run(
        [program("python"), script, json.dumps(task), result],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout.partition("nanobind: leaked")[0][-5000:]
    seen = json.loads(result.read_text())
    # Five pages of each role. The second rank shares the first one's host pool, and takes only its indexer's.
    assert [seen[ranks].pop("pages_taken") for ranks in ("1", "2")] == [[10], [10, 5]]
    for ranks in ("1", "2"):
        assert seen[ranks].pop("host_pools") == 1
        assert {
            case: (saw["prompt_tokens_computed"], saw["wrong_rows"]) for case, saw in seen[ranks].items()
        } == {
            "handoff": (1, 0),
            "next_turn": (1, 0),
            "lost_handoff": (300 - 256, 0),  # Its full pages come from the prefix cache.
            "plain_prefill": (300, 0),
        }
    assert moved(b, "remote_deliver") > 0
    assert 'the prefill engine lacks the kvrouterd option "hisparse"' in run.stdout
    assert '"kv_role": "kv_consumer"' in seen["refusal"]
