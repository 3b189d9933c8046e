"""Calls a gateway as its users do, and starts a fleet behind one."""

import http.client
import json
import uuid
from contextlib import closing
from types import SimpleNamespace

from tests.gateway.simulated import MODEL
from tests.support import MIB, eventually


def send(address, path, body, headers=None, method="POST"):
    """Returns the connection, with the request sent."""
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    route = response.getheader("x-kvrouterd-route", "")
    return SimpleNamespace(
        status=response.status,
        text=text,
        json=json.loads(text) if text.startswith("{") else None,
        route=dict(each.split("=", 1) for each in route.split("; ") if each),
    )


def call(gateway, path, body=None, headers=None):
    return receive(send(gateway.listen, path, body, headers, "GET" if body is None else "POST"))


def chat_body(*turns, **fields):
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)
    ]
    return {"model": MODEL, "messages": messages} | fields


def chat(gateway, *turns, headers=None, **fields):
    return call(gateway, "/v1/chat/completions", chat_body(*turns, **fields), headers)


def text(characters=800):
    return (uuid.uuid4().hex * (characters // 32 + 1))[:characters]


def explain(gateway, *turns, **fields):
    return receive(send(gateway.http, "/v1/explain", chat_body(*turns, **fields))).json


def problems(gateway):
    return {each["kind"]: each["what"] for each in json.loads(gateway.get("/v1/status"))["problems"]}


def counted(gateway, name, **labels):
    return gateway.metric(f"kvrouterd_gateway_{name}", **labels)


def start_fleet(cluster, engines, *flags, events=False, probes=None, **report):
    """A router, a node for each engine, and a gateway that has probed them."""
    router = cluster.router()
    nodes = [
        cluster.node(
            8 * MIB, router, f"--engine-url={each.url}", *[f"--engine-events={each.events}"] * events
        )
        for each in engines
    ]
    cluster.wait_ready()
    for engine, node in zip(engines, nodes, strict=True):
        engine.connect(node, publishes=events, **report)
    gateway = cluster.gateway(router, *flags)
    gateway.wait_ready()
    wait_for_probes(gateway, len(engines) if probes is None else probes)
    return gateway, router, nodes


def wait_for_probes(gateway, probes):
    eventually(lambda: counted(gateway, "checks_total", check="probe", outcome="right") >= probes)
