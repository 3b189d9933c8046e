"""Real `vllm serve` processes on a CPU, from the environment that scripts/engines/vllm.sh names."""

import json
import os
import random
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from kvrouterd.cli.cluster import free_address, wait_until
from kvrouterd_client import Client, RouterClient
from tests.support import eventually, free_ports, kill, new_hashes

ROOT = Path(__file__).parents[2]
MODULE = "kvrouterd_client.connectors.vllm"
PAGE_TOKENS = 32
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    if "KVROUTERD_TEST_VLLM" not in os.environ:
        raise RuntimeError(
            "KVROUTERD_TEST_VLLM must name vLLM's environment: run scripts/test_engines.sh vllm"
        )
    return f"{os.environ['KVROUTERD_TEST_VLLM']}/bin/{name}"


def vllm_version():
    (folder,) = Path(program("python")).parents[1].glob("lib/*/site-packages/vllm-*.dist-info")
    return tuple(map(int, folder.name.removeprefix("vllm-").split(".")[:2]))


def with_triton():
    """0.35 needs Triton to speculate or take embeddings. It accepts the interpreter if it sees no device."""
    return {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if vllm_version() >= (0, 35) else {}


def environment(threads=1):
    return os.environ | {
        "PYTHONPATH": f"{ROOT}/client:{ROOT}/tests/engines/vllm_cpu",
        "PYTHONDONTWRITEBYTECODE": "",  # Compiling vLLM anew in each process would take minutes.
        "VLLM_TARGET_DEVICE": "cpu",
        "TORCHDYNAMO_DISABLE": "1",  # Even in eager mode, the sampler would spend a minute compiling.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(threads),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork" if threads == 1 else "spawn",
        "VLLM_SERVER_DEV_MODE": "1",  # For the endpoints that reset caches.
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }


def with_extras():
    """The variables that let vLLM import NIXL and torchvision."""
    return {"PYTHONPATH": f"{environment()['PYTHONPATH']}:{Path(program('python')).parents[2]}/extras"}


def connector(node, policy="recompute", **options):
    return {
        "kv_connector": "KvrouterdConnector",
        "kv_connector_module_path": MODULE,
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"address": node.address, **options},
    }


def download(model):
    from huggingface_hub import snapshot_download

    snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return model


def tiny_model(folder, kind, **config):
    """Random weights, large enough that every token of the prompt shows in the output."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | tokens | {"initializer_range": 0.1} | config)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    return folder / kind


def share(source, node, prompt):
    """Has `source` compute a prompt, and waits until the router would tell another node of its pages."""
    answer = source.complete(prompt)
    source.forget()
    wait_for_router(node)
    return answer


def wait_for_router(node):
    """A node reports in order, so once the router knows a later page, it knows them all."""
    hashes, router = new_hashes(1), RouterClient(node.router.listen)
    with router, Client(node.address) as client:
        client.register(model="marker", page_tokens=1, layers=[np.ones((1, 8))]).store(hashes, [0]).result()
        eventually(lambda: router.match("marker", hashes).fleet_pages)


def start_nodes(cluster, count):
    router = cluster.router()
    nodes = [cluster.node(256 << 20, router) for _ in range(count)]
    for node in nodes:
        node.router = router
    cluster.wait_ready()
    return nodes


def node_for_engine(cluster, router, ranks=1):
    """A node that names its engine, and listens for its events: vLLM connects to a loopback address."""
    address, (events, replay) = free_address(), (f"tcp://127.0.0.1:{free_ports(ranks)}" for _ in "ab")
    flags = "--engine-url", f"http://{address}", "--engine-events", events, "--engine-events-bind"
    node = cluster.node(256 << 20, router, *flags)
    node.router, node.engine_address = router, address
    node.events_config = {"enable_kv_cache_events": True, "endpoint": events, "replay_endpoint": replay}
    return node


def server_with_events(folder, model, node, transfer_config, *flags, **options):
    """For a node from `node_for_engine`."""
    flags = "--kv-events-config", json.dumps(node.events_config), *flags
    return Server(folder, model, transfer_config, *flags, address=node.engine_address, **options)


def tiering(node, **options):
    tier = {"type": "KvrouterdTier", "module_path": MODULE, "address": node.address, "lookup_timeout": 5}
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "spec_name": "CpuTieringSpec",
            "spec_module_path": "cpu_tiering",
            "cpu_bytes_to_use": 32 << 20,
            "secondary_tiers": [tier | options],
        },
    }


def restart(node):
    kill(node)
    node.start("--start-empty")
    node.wait_ready()


def rise_of(read, *arguments, **labels):
    """Returns a function that tells how far a counter has risen since now."""
    before = read(*arguments, **labels)
    return lambda: read(*arguments, **labels) - before


def new_prompt(tokens, vocabulary=range(100, 500)):
    return random.choices(vocabulary, k=tokens)


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached_tokens: int
    params: dict | None

    def is_like(self, other):
        """The log probabilities would show damaged KV that happens not to change a token."""
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.tokens == other.tokens and all(abs(ours - theirs) < 1e-3 for ours, theirs in pairs)


class Server:
    def __init__(
        self,
        folder,
        model,
        transfer_config,
        *flags,
        threads=1,
        in_process=False,
        address=None,
        takes_text=False,
        variables=None,
    ):
        """With `in_process`, the worker is in the scheduler's process, as on one GPU. It starts sooner."""
        self.model, self.http = str(model), address or free_address()
        self._log = Path(folder) / f"vllm-{self.http.rpartition(':')[2]}.log"
        command = [
            *(
                program("vllm"),
                "serve",
                self.model,
                "--host",
                "127.0.0.1",
                "--port",
                self.http.rpartition(":")[2],
            ),
            *("--dtype", "float32", "--enforce-eager", "--max-model-len", "2048"),
            *("--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.05"),
            *("--block-size", str(PAGE_TOKENS), "--enable-prompt-tokens-details"),
            *(() if takes_text else ("--skip-tokenizer-init",)),
            *(("--kv-transfer-config", json.dumps(transfer_config)) if transfer_config else ()),
            *("--worker-extension-cls", "worker_extension.Extension", *flags),
        ]
        variables = environment(threads) | (variables or {})
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if in_process else "1"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def wait_ready(self):
        def is_ready():
            assert self.process.poll() is None, f"vLLM exited; see {self._log}:\n{self.log[-3000:]}"
            time.sleep(0.2)
            with suppress(OSError), self.open("/health"):
                return True

        wait_until(is_ready, "vLLM to start", 600)
        return self

    def open(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://{self.http}{path}", data, {"Content-Type": "application/json", **(headers or {})}
        )
        return _WITHOUT_PROXY.open(request, timeout=120)

    def post(self, path, body=None, headers=None):
        with self.open(path, body or {}, headers) as response:
            return json.loads(response.read() or "null")

    def body(self, prompt, tokens, **fields):
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"model": self.model, "prompt": prompt, "max_tokens": tokens, **options, **fields}

    def complete(self, prompt, tokens=8, rank=None, **fields):
        body = self.body(prompt, tokens, logprobs=0, return_tokens_as_token_ids=True, **fields)
        headers = None if rank is None else {"X-data-parallel-rank": str(rank)}
        response = self.post("/v1/completions", body, headers)
        choice, details = response["choices"][0], response["usage"].get("prompt_tokens_details") or {}
        return Answer(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            details.get("cached_tokens", 0),
            response.get("kv_transfer_params"),
        )

    def compute(self, prompt, tokens=8):
        """The right answer, from no cache: a salt gives the prompt hashes that nobody has seen."""
        return self.complete(prompt, tokens, cache_salt=os.urandom(8).hex())

    def prefill(self, prompt):
        return self.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True}).params

    def forget(self):
        """Empties vLLM's own prefix cache, which it refuses to do until every save has ended."""
        wait_until(lambda: self.post("/reset_prefix_cache")["success"], "vLLM's blocks to be free", 30)

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def ended(self, operation, status="ok"):
        return self.metric("vllm:kvrouterd_operations_total", operation=operation, status=status)

    def pages(self, operation):
        return self.metric("vllm:kvrouterd_pages_total", operation=operation)
