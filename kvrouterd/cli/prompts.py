"""The flags that give a prompt as text, and the request that they make."""

import io
import json
import os
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from kvrouterd.gateway.request import CHAT, COMPLETIONS, RefusalError, Request
from kvrouterd.serving.settings import values

FORMS = "--prompt, --prompt-file or --chat"


def prompt_options(command: Any) -> Any:
    """Pass what they give to `PromptFlags.take`."""
    for option in (
        click.option("--engine-key-file", type=values.path, metavar="FILE", help="The engines' API key."),
        click.option("--tokenizer", metavar="NAME", help="A hub id or folder.  [default: ask an engine]"),
        click.option("--chat", metavar="FILE", help="A JSON list of messages, or a whole chat request."),
        click.option("--prompt-file", metavar="FILE", help="The same from a file. - is standard input."),
        click.option("--prompt", metavar="TEXT", help="A completion's prompt."),
        click.option("--tenant", default="", type=values.label, metavar="NAME"),
        click.option(
            "--model",
            type=values.label,
            metavar="NAME",
            help="As requests name it, or with its revision.  [default: the one that --chat names]",
        ),
    ):
        command = option(command)
    return command


@dataclass(frozen=True)
class PromptFlags:
    model: str | None
    tenant: str
    prompt: str | None
    prompt_file: str | None
    chat: str | None
    tokenizer: str | None
    engine_key_file: Path | None

    @classmethod
    def take(cls, flags: dict[str, Any]) -> "PromptFlags":
        """Removes its own from a command's flags."""
        return cls(*(flags.pop(each.name) for each in fields(cls)))

    @property
    def forms(self) -> int:
        return sum(each is not None for each in (self.prompt, self.prompt_file, self.chat))

    def request(self) -> Request:
        if self.forms != 1:
            raise click.UsageError(f"give one of {FORMS}")
        if self.chat is not None:
            path, body = CHAT, _read_chat(self.chat)
        else:
            # An editor ends a file with a newline, which is no part of the prompt.
            prompt = self.prompt if self.prompt_file is None else _read(self.prompt_file).removesuffix("\n")
            if not prompt:
                raise click.UsageError("the prompt is empty")
            path, body = COMPLETIONS, {"prompt": prompt}
        try:
            request = Request.of(path, body | ({"model": self.model} if self.model else {}), {})
            json.dumps(request.fields, ensure_ascii=False).encode()
        except RefusalError as refusal:
            raise click.UsageError(f"--chat {self.chat}: {refusal}") from None
        except UnicodeError:
            raise click.UsageError("the prompt is not valid Unicode") from None
        if not request.model:
            raise click.UsageError("give --model")
        return request


def _read(name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(os.path.expanduser(name)).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise click.UsageError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise click.UsageError(f"{name} is not text in UTF-8 or UTF-16: {error}") from None


def _read_chat(name: str) -> dict[str, Any]:
    try:
        document = json.loads(_read(name))
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"--chat {name} is not JSON: {error}") from None
    body = document if isinstance(document, dict) else {"messages": document}
    messages = body.get("messages")
    if not messages or not isinstance(messages, list):
        raise click.UsageError(f"--chat {name} must be a list of messages, or a request that has `messages`")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise click.UsageError(f"--chat {name}: message {number} must be an object with a `role`")
        if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise click.UsageError(f"--chat {name}: message {number} has no `content`")
    return body
