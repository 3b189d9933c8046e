"""What a real engine's connector and events have told its node and the router."""

import json
import subprocess
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvrouterd.serving.recipes import check_recipe, prompt_hashes
from kvrouterd_client import RouterClient
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import fill_hashes
from tests.support import Stream, engines_of, eventually


def own_cases(python, engine, environment):
    command = [python, Path(__file__).with_name("recipe_cases.py"), engine]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def report_of(node):
    """Once the node has it, and the engine's events are arriving."""

    def is_ready():
        listed = engines_of(node)
        return listed.connectors and not any(source.failure for source in listed.event_sources)

    eventually(is_ready, 60)
    (connector,) = engines_of(node).connectors
    check_recipe(connector.report)
    return connector.report


def found(node, tokens, salt="", adapter=None):
    """The leading pages that the recipe finds: in the fleet, and in the engine's own cache."""
    report = report_of(node)
    hashes, name = prompt_hashes(report, tokens, salt, adapter), report.model.partition("@")[0]
    with RouterClient(node.router.listen, timeout=20) as router:
        stored = router.match(report.model, hashes.pages, tenant=report.tenant)
        in_events = router.match(name, hashes.events or hashes.pages, tenant=report.tenant)
    return stored.fleet_pages, sum(each.engine_pages for each in in_events.nodes.values())


def in_engines(node, tokens):
    """The number of each event source that has the prompt, with its leading pages."""
    report = engines_of(node).connectors[0].report
    prompt = router_pb2.Prompt(model=report.model, tenant=report.tenant)
    fill_hashes(prompt.hashes, prompt_hashes(report, tokens).pages)
    with Stream(node.router.listen, router_pb2_grpc.RouterServiceStub, "Match") as stream:
        stream.send(router_pb2.MatchRequest(queries=[prompt]))
        return [(each.number, each.pages) for each in stream.receive().answers[0].engine_prefixes]


def write_adapter(folder, seed):
    """A LoRA adapter for `tiny_model`, strong enough to change every answer."""
    folder.mkdir(exist_ok=True)
    numbers, tensors = torch.Generator().manual_seed(seed), {}
    sizes = {"q_proj": 256, "k_proj": 128, "v_proj": 128}
    for layer in range(4):
        for module, size in sizes.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{name}.lora_A.weight"] = 0.2 * torch.randn(8, 256, generator=numbers)
            tensors[f"{name}.lora_B.weight"] = 0.2 * torch.randn(size, 8, generator=numbers)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": list(sizes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
