"""The commands that take text, and what `status` and `doctor` say of gateways."""

import asyncio
import json
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import click
import pytest
from aiohttp import web

from kvrouterd.cli.cluster import Cluster, free_address
from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd.cli.prompt_pages import prefix_tokens
from kvrouterd.gateway.request import CHAT, Request
from kvrouterd.serving.recipes import Adapter, prompt_hashes
from kvrouterd.serving.security import policy
from tests.certificates import issue_certificates
from tests.forking import fork_daemon
from tests.gateway.calls import explain, receive, send, start_fleet, text
from tests.gateway.simulated import MODEL, SimulatedEngine, byte_tokens, vllm_hashes
from tests.support import MIB, command, engines_of, eventually


@pytest.fixture(scope="module", autouse=True)
def quick_starts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvrouterd.cli.cluster.start_child", fork_daemon)
        yield


@pytest.fixture(autouse=True)
def own_credentials(monkeypatch):
    """A command sets those of the whole process."""
    monkeypatch.setattr(policy, "credentials", policy.credentials)


@pytest.fixture(scope="module")
def served(quick_starts):
    """Two engines with their nodes, a node without one, and a gateway."""
    with ExitStack() as stack:
        cluster, engines = stack.enter_context(Cluster()), [SimulatedEngine(), SimulatedEngine()]
        for engine in engines:
            stack.callback(engine.close)
        gateway, router, nodes = start_fleet(cluster, engines)
        (spare := cluster.node(8 * MIB, router)).wait_ready()
        eventually(lambda: router.metric("kvrouterd_router_nodes") == 3)
        yield SimpleNamespace(gateway=gateway, router=router, nodes=nodes, spare=spare, engines=engines)


def answer(*arguments, stdin=None):
    done = command(*arguments, "--json", stdin=stdin)
    assert done.exit_code == 0, (done.output, done.exception)
    return json.loads(done.stdout)


def refusal(*arguments, stdin=None):
    done = command(*arguments, stdin=stdin)
    assert isinstance(done.exception, SystemExit), done.exception
    return done.stderr


def compute(engine, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    assert receive(send(engine.address, path, body)).status == 200


def test_a_system_prompt_is_found_pinned_and_copied_by_its_text(served, tmp_path):
    system, (home, other) = {"role": "system", "content": text(790)}, served.nodes
    compute(served.engines[0], {"messages": [system, {"role": "user", "content": text()}]})
    (chat := tmp_path / "system.json").write_bytes(
        json.dumps([system], indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    flags = "--model", MODEL, "--chat", chat
    pages = len("<system>" + system["content"]) // 16
    eventually(lambda: answer("lookup", "--node", other.address, *flags)["pages"])
    assert answer("lookup", "--node", other.listen, *flags) == {
        "model": f"{MODEL}@1",
        "pages": pages,
        "asked_pages": pages,
        "nodes": [{"node": home.listen, "memory_pages": pages, "disk_pages": pages, "engine_pages": 0}],
    }
    assert answer("pin", "--node", home.address, *flags)["pages"] == pages
    hashes = [each.hex() for each in vllm_hashes(byte_tokens({"messages": [system]}), 16)]
    assert answer("unpin", "--node", home.address, "--model", f"{MODEL}@1", *hashes[:3])["pages"] == 3
    assert answer("unpin", "--node", home.address, *flags)["pages"] == pages - 3
    # This node has no engine, so the recipe and the tokens come from the others.
    assert answer("prefetch", "--node", served.spare.address, *flags)["pages"] == pages
    assert answer("replicate", "--node", home.address, "--nodes=3", *flags)["pages"] == pages
    eventually(lambda: len(answer("lookup", "--node", home.address, *flags)["nodes"]) == 3)
    shown = command("lookup", "--node", home.address, "--model", f"{MODEL}@1", *hashes).stdout
    assert other.listen in shown and f"{pages} of {pages} pages" in shown


def test_each_form_of_a_prompt_names_the_same_pages(served, tmp_path):
    prompt, node = f"é\n{text(316)}", f"--node={served.nodes[0].address}"
    compute(served.engines[0], {"prompt": prompt + "and more"})
    saved = prompt.replace("\n", "\r\n") + "\r\n"
    (file := tmp_path / "prompt.txt").write_bytes(saved.encode("utf-16"))
    for form in (("--prompt", prompt), ("--prompt-file", file), ("--prompt-file", "-")):
        done = answer("prefetch", node, "--model", f"{MODEL}@1", *form, stdin=saved.encode("utf-8-sig"))
        assert done["pages"] == 19
    request = {"model": MODEL, "cache_salt": "ours", "messages": [{"role": "user", "content": text(314)}]}
    assert "no node holds page 0" in refusal("pin", node, "--chat=-", stdin=json.dumps(request))
    compute(served.engines[0], request)
    assert answer("prefetch", node, "--chat=-", stdin=json.dumps(request))["pages"] == 20


@pytest.mark.parametrize(
    ("flags", "stdin", "cause"),
    [
        ("--model=other --prompt=a", None, f"the model other. Known: {MODEL}@1"),
        (f"--model={MODEL}@2 --prompt=a", None, f"Known: {MODEL}@1"),
        (f"--model={MODEL} --tenant=b --prompt=a", None, "of --tenant b. Known"),
        (f"--model={MODEL} --prompt=abc", None, "3 tokens do not fill a page of 16"),
        ("--model=m", None, "give either HASHES or one of --prompt"),
        ("--model=m --prompt=a 0011223344556677", None, "give either HASHES or one of --prompt"),
        ("--prompt=a", None, "give --model"),
        ("0011223344556677", None, "give --model"),
        ("--model=m --prompt-file=-", "\n", "the prompt is empty"),
        ("--model=m --prompt-file=-", b"caf\xe9 au lait", "is not text in UTF-8"),
        ("--model=m --prompt-file=absent.txt", None, "cannot read absent.txt: No such file"),
        ("--model=m --chat=-", "[{", "is not JSON: Expecting"),
        ("--model=m --chat=-", '{"prompt": "a"}', "must be a list of messages"),
        ("--model=m --chat=-", '["a"]', "message 1 must be an object with a `role`"),
        ("--model=m --chat=-", '[{"role": "user"}]', "message 1 has no `content`"),
        ("--model=m --chat=-", '[{"role": "user", "content": [{"type": "image_url"}]}]', "images"),
    ],
)
def test_bad_input_is_named(served, flags, stdin, cause):
    assert cause in refusal("pin", f"--node={served.nodes[0].address}", *flags.split(), stdin=stdin)


def plain(messages):
    return "".join(f"<{each['role']}>{each['content']}." for each in messages)


def with_thoughts_in_the_last_turn(messages):
    return plain(messages[:-1]) + f"<{messages[-1]['role']}>(thinks){messages[-1]['content']}."


def with_the_system_in_the_first_user(messages):
    if len(messages) == 1:
        raise click.ClickException("no user")
    return f"<user>{messages[0]['content']} {messages[1]['content']}." + plain(messages[2:])


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize(
    "template", [plain, with_thoughts_in_the_last_turn, with_the_system_in_the_first_user]
)
def test_a_chat_stands_for_what_later_chats_start_with(template, turns):
    chat = [{"role": role, "content": text(50)} for role in ("system", "user", "assistant", "user")]

    async def tokenize(request):
        """As an engine that always adds the generation prompt."""
        return list(f"{template(request.messages)}<assistant>".encode())

    prefix = bytes(asyncio.run(prefix_tokens(Request(CHAT, {"messages": chat[:turns]}), tokenize))).decode()
    assert template(chat).startswith(prefix) and chat[turns - 1]["content"] in prefix


def test_a_lone_node_without_an_engine_url_takes_a_tokenizer(cluster, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, node = AutoTokenizer.from_pretrained(DEMO_MODEL), cluster.node(8 * MIB, None)
    engine = SimulatedEngine(
        block_tokens=1,
        tokenize=lambda body: tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)[
            "input_ids"
        ],
    )
    with ExitStack() as stack:
        stack.callback(engine.close)
        node.wait_ready()
        engine.connect(node)
        system = {"role": "system", "content": "You count coins."}
        compute(engine, {"messages": [system, {"role": "user", "content": "How many?"}]})
        (chat := tmp_path / "system.json").write_text(json.dumps([system]))
        flags = f"--node={node.address}", f"--model={MODEL}", f"--chat={chat}"
        eventually(lambda: "no --engine-url for it. Give --tokenizer" in refusal("lookup", *flags))
        found = answer("lookup", *flags, f"--tokenizer={DEMO_MODEL}")
        tokens = len(tokenizer.apply_chat_template([system])["input_ids"])
        assert found["pages"] == found["asked_pages"] == found["nodes"][0]["memory_pages"] == tokens


class EngineWithAdapter(SimulatedEngine):
    async def _handle(self, request):
        if request.path != "/v1/models" or request.headers.get("authorization") != "Bearer key":
            return await super()._handle(request)
        return web.json_response(
            {"data": [{"id": MODEL}, {"id": "tuned", "root": "/tuned", "parent": MODEL}]}
        )


def test_a_name_stands_for_each_revision_and_an_adapter_for_its_own_pages(cluster, tmp_path):
    with closing(EngineWithAdapter(key="key")) as old, closing(SimulatedEngine()) as new:
        node = cluster.node(8 * MIB, None, f"--engine-url={old.url}")
        node.wait_ready()
        old.connect(node, "1", adapters={"tuned": "v1"}), new.connect(node, "2")
        eventually(lambda: len(engines_of(node).connectors) == 2)
        flags = f"--node={node.address}", f"--prompt={(prompt := text(64))}"
        compute(new, {"prompt": prompt})
        assert answer("pin", *flags, f"--model={MODEL}")["pages"] == 4
        assert answer("lookup", *flags, f"--model={MODEL}")["model"] == f"{MODEL}@2"
        assert "no node holds page 0" in refusal("pin", *flags, f"--model={MODEL}@1")

        assert "does not list the adapter tuned" in refusal("pin", *flags, "--model=tuned")
        (key := tmp_path / "key").write_text("key\n")
        (report,) = (each.report for each in engines_of(node).connectors if each.report.adapters)
        hashes = prompt_hashes(report, list(prompt.encode()), adapter=Adapter("tuned", "/tuned")).pages
        assert old._caches[0].store(hashes[:3], range(3)).result().pages == 3
        assert answer("lookup", *flags, "--model=tuned", f"--engine-key-file={key}")["pages"] == 3
        assert answer("lookup", *flags, f"--model={MODEL}@1")["pages"] == 0


def test_explain_agrees_with_and_without_a_gateway(served):
    messages = [{"role": "user", "content": (prompt := text())}]
    compute(served.engines[1], {"messages": messages})
    eventually(lambda: explain(served.gateway, prompt)["nodes"])
    for source in (f"--gateway={served.gateway.http}", f"--router={served.router.listen}"):
        flags = "explain", source, "--chat=-"
        plan = answer(*flags, f"--model={MODEL}@1", stdin=json.dumps(messages))
        assert [(each["engine"], each["reason"]) for each in plan["engines"]] == [
            (served.engines[1].url, "node"),
            (served.engines[0].url, "peer"),
        ]
        assert [(each["node"], each["memory_tokens"]) for each in plan["nodes"]] == [
            (served.nodes[1].listen, 800)
        ]
        shown = command(*flags, f"--model={MODEL}", stdin=json.dumps(messages)).stdout
        assert f"It would go to {served.engines[1].url}: the prefix is in its node's memory" in shown
        assert f"only {MODEL}" in refusal("explain", source, "--model=other", "--prompt=a")
    assert not any(prompt in json.dumps(body) for body, _ in served.engines[0].received)
    for flag, cause in (
        (f"--gateway={served.gateway.listen}", "Is that the gateway's --http?"),
        (f"--gateway={free_address()}", "cannot connect"),
        (f"--router={(absent := free_address())}", f"router {absent}"),
    ):
        assert cause in refusal("explain", flag, f"--model={MODEL}", "--prompt=a")


def test_status_and_doctor_show_each_gateway_once(served):
    name = f"{socket.gethostname()}:{served.gateway.listen.partition(':')[2]}"
    status = "status", f"--router={served.router.listen}", "--interval=200ms"
    eventually(lambda: all(each["gateways"] for each in answer(*status)["nodes"]))
    for flags in ((), (f"--gateway={served.gateway.http}",)):
        report = answer(*status, *flags)
        assert [(each["address"], each["healthy_engines"]) for each in report["gateways"]] == [(name, 2)]
        assert [each["kind"] for each in report["problems"]].count("gateway_no_events") == 2
    shown = command(*status).stdout
    assert "2 of 2" in shown and f"! gateway {name}: engine {served.engines[0].url}" in shown
    assert answer("health", "gateway", f"--http={served.gateway.http}")["healthy"]

    node, absent = served.nodes[0], free_address()
    flags = [f"--state-dir={node.folder}", f"--listen={node.listen}", f"--router={served.router.listen}"]
    doctor = fork_daemon(
        "kvrouterd",
        *("doctor", "--json", "--host-pool=8MiB", "--log-level=error", f"--gateway={absent}", *flags),
        stdout=SimpleNamespace(name=node.folder / "doctor"),
    )
    assert doctor.wait(60) == 1
    findings = json.loads((node.folder / "doctor").read_text().splitlines()[-1])
    of_gateways = [
        (each["level"], each["what"].partition(": ")[0]) for each in findings if each["check"] == "gateway"
    ]
    assert sorted(of_gateways) == [("fail", absent), ("warn", name), ("warn", name)]


def test_a_gateway_that_reaches_no_node_is_asked_with_the_fleets_credentials(cluster, tmp_path):
    (token := tmp_path / "token").write_text("0123456789abcdef")
    tls = [f"--{name.replace('_', '-')}={path}" for name, path in issue_certificates(tmp_path).items()]
    https = free_address()
    gateway = cluster.gateway(
        None, f"--router={free_address()}", f"--https={https}", f"--token-file={token}", *tls
    )
    gateway.wait_ready()
    status = "status", "--interval=200ms"
    report = answer(*status, f"--gateway={https}", f"--token-file={token}", *tls)
    assert {each["kind"] for each in report["problems"]} == {"gateway_no_engines", "gateway_no_router"}
    for flags, cause in (
        ([f"--gateway={https}", *tls], "the token is missing"),
        ([f"--gateway={gateway.http}"], "--https only"),
    ):
        done = command(*status, *flags)
        assert done.exit_code == 1 and cause in done.stdout
