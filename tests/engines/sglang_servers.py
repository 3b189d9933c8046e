"""Real SGLang servers, started with the flags of docs/sglang.md. scripts/engines/sglang.sh installs them."""

import json
import os
import random
import re
import secrets
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrouterd.cli.cluster import free_address
from kvrouterd.cli.main import DEMO_MODEL
from tests.support import eventually

VERSIONS = ("0.5.23", "1.0.1")
PAGE_TOKENS = 16
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrouterd-engines/sglang"
PYTHON = HOME / "bin/python"

ON_CPU = [
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
    *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--disable-overlap-schedule"),
    *("--max-total-tokens", "2048", "--context-length", "1024", "--page-size", str(PAGE_TOKENS)),
    *("--max-running-requests", "4"),
    *("--skip-server-warmup", "--enable-metrics", "--sleep-on-idle", "--host", "127.0.0.1"),
]
# Long, since two engines and their daemons may share two cores.
PATIENT = {"lookup_timeout": 5, "load_timeout": 20}


def environment(version):
    assert (HOME / "versions" / version).exists(), (
        f"SGLang {version} is missing: run scripts/engines/sglang.sh"
    )
    here = Path(__file__).parent
    models = {path.stem for path in (HOME / "versions" / version / "sglang/srt/models").glob("*.py")}
    return os.environ | {
        "PYTHONPATH": f"{here / 'sglang_cpu'}:{HOME / 'versions' / version}:{here.parents[1] / 'client'}",
        "PATH": f"{PYTHON.parent}:{os.environ['PATH']}",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
        # Imports are most of a start: keep their bytecode, and skip the models that no test runs.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(HOME / "bytecode"),
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(models - {"llama", "gemma2", "deepseek_v2"}),
    }


def hicache_flags(node):
    config = {
        "backend_name": "kvrouterd",
        "module_path": "kvrouterd_client.connectors.sglang.hicache",
        "class_name": "KvrouterdStorage",
        "interface_v1": 1,
        "prefetch_threshold": PAGE_TOKENS,
        "address": node.address,
        **PATIENT,
    }
    return [
        *("--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"),
        *("--hicache-storage-backend-extra-config", json.dumps(config)),
        *("--hicache-storage-prefetch-policy", "wait_complete"),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first", "--hicache-ratio", "2"),
    ]


def linker_flags(node, options=None, **modes):
    config = {
        "linker": "KvrouterdLinker",
        "linker_module_path": "kvrouterd_client.connectors.sglang.linker",
        "linker_extra_config": {"address": node.address, **PATIENT, **(options or {})},
        **modes,
    }
    return [
        *("--enable-unified-cache-external-linker", "--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(config)),
    ]


def node_for_engine(cluster, router):
    """A node that names its engine, and connects to its events."""
    address, events = free_address(), f"ipc://{cluster.folder}/events-{len(cluster.daemons)}"
    node = cluster.node(256 << 20, router, "--engine-url", f"http://{address}", "--engine-events", events)
    node.router, node.engine_address = router, address
    node.events_config = {"publisher": "zmq", "endpoint": events, "replay_endpoint": f"{events}-replay"}
    return node


def server_with_events(version, folder, node, flags, **options):
    """For a node from `node_for_engine`."""
    flags = [*flags, "--kv-events-config", json.dumps(node.events_config), "--enable-cache-report"]
    return Server(version, folder, flags, address=node.engine_address, **options)


def new_prompt(seed):
    """About 150 tokens, whose answer lies in the early pages."""
    numbers = random.Random(seed)
    facts = "".join(f"Locker {locker} holds {numbers.randrange(10, 99)} coins. " for locker in range(1, 14))
    return f"{numbers.randrange(10**6)}: {facts}To repeat: Locker 3 holds"


class Server:
    def __init__(self, version, folder, flags, model=DEMO_MODEL, address=None):
        folder.mkdir()
        self.folder, self.address = folder, address or free_address()
        self._admin_key = secrets.token_hex(8)
        self.alter_kv_if = folder / "alter"
        self.fail_second_rank_if = folder / "fail"
        controls = {
            "ALTER_KV_IF": self.alter_kv_if,
            "FAIL_SECOND_RANK_IF": self.fail_second_rank_if,
            "LOAD_GATE": folder / "gate",
        }
        command = [PYTHON, "-m", "sglang.launch_server", "--model-path", model, *ON_CPU, *flags]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--admin-api-key", self._admin_key, "--port", self.address.partition(":")[2]],
                env=environment(version) | controls,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def check_log(self):
        """No traceback passes through the client."""
        assert not re.search(r'File ".*kvrouterd_client', self.log), self.log[-4000:]

    def call(self, path, body=None):
        request = urllib.request.Request(
            f"http://{self.address}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json", "Authorization": f"Bearer {self._admin_key}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return reply.read().decode()

    def succeeds(self, path, body=None):
        assert self.process.poll() is None, self.log[-4000:]
        with suppress(OSError):
            self.call(path, body)
            return True
        return False

    def wait_ready(self):
        eventually(lambda: self.succeeds("/model_info"), timeout_s=600)

    def generate(self, prompt, sampling=None, **fields):
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True, **(sampling or {})}
        given = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        answer = json.loads(
            self.call("/generate", {**given, "sampling_params": sampling, "return_logprob": True, **fields})
        )
        assert answer["meta_info"]["finish_reason"]["type"] == "length", answer
        return answer | {"scores": [score for score, *_ in answer["meta_info"]["output_token_logprobs"]]}

    @contextmanager
    def held_load(self, start):
        """Calls `start`, and yields its result once the engine is about to load. The load goes on at exit."""
        os.mkfifo(gate := self.folder / "gate")
        started, pipes = start(), []

        def has_arrived():
            with suppress(OSError):
                pipes.append(os.open(gate, os.O_WRONLY | os.O_NONBLOCK))
            return pipes

        try:
            eventually(has_arrived, timeout_s=60)
            yield started
        finally:
            gate.unlink()
            for pipe in pipes:
                os.close(pipe)

    def forget(self):
        """Empties the engine's own caches, which it does only when its stores have ended."""
        eventually(lambda: self.succeeds("/flush_cache", {}), timeout_s=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
