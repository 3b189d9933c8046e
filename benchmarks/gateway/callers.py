"""Sends streamed chats, and times their first tokens."""

import asyncio
import json
import time
from itertools import cycle
from typing import NamedTuple

import aiohttp


class Reply(NamedTuple):
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int


async def on_schedule(addresses, chats, clock_speed):
    """An open loop. A time counts from when its request was due, so a late caller hides nothing."""
    bodies = [chat.body() for chat in chats]
    async with _session() as session, asyncio.TaskGroup() as group:
        started_s = time.monotonic()
        calls = []
        for chat, body, address in zip(chats, bodies, cycle(addresses)):
            due_s = started_s + chat.arrives_at_s / clock_speed
            await asyncio.sleep(due_s - time.monotonic())
            calls.append(group.create_task(_call(session, address, body, min(due_s, time.monotonic()))))
    return [call.result() for call in calls]


async def one_by_one(addresses, chats):
    bodies = [chat.body() for chat in chats]
    async with _session() as session:
        return [
            await _call(session, address, body, time.monotonic())
            for body, address in zip(bodies, cycle(addresses))
        ]


def _session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(120),
        raise_for_status=True,
    )


async def _call(session, address, body, due_s):
    async with session.post(f"http://{address}/v1/chat/completions", data=body) as response:
        await response.content.readline()
        first_token_s = time.monotonic() - due_s
        *_, last, done = (await response.content.read()).split(b"data: ")
    assert done.strip() == b"[DONE]"
    usage = json.loads(last)["usage"]
    return Reply(first_token_s, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
