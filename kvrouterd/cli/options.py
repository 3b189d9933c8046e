"""What the subcommands share: flags made from a schema, and examples in the help."""

import functools
from collections.abc import Callable
from typing import Any

import click

from kvrouterd.serving.address import Address
from kvrouterd.serving.security import policy
from kvrouterd.serving.settings.fields import settings_of
from kvrouterd.serving.settings.schema import CredentialSettings
from kvrouterd.serving.settings.sources import CONFIG_VARIABLE, Schema, load, load_one
from kvrouterd.serving.settings.values import SWITCH, path

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
gateways_option = click.option(
    "--gateway",
    "gateways",
    multiple=True,
    type=Address.parse,
    metavar="HOST:PORT",
    help="Ask this gateway's --http, or with TLS its --https. Others are heard of through the nodes.",
)
config_option = click.option(
    "--config",
    type=path,
    envvar=CONFIG_VARIABLE,
    metavar="FILE",
    help="A TOML file. Variables such as KVROUTERD_LOG_LEVEL override it, and flags override both.",
)


def examples(*commands: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  kvrouterd {command}" for command in commands)


def setting_options(schema: Any) -> Callable[[Any], Any]:
    """Adds --config, and a flag for each setting. Pass what they give to `read_settings`."""

    def decorate(command: Any) -> Any:
        for each in reversed(settings_of(schema)):
            meaning = each.meaning + (" Repeatable." if each.kind.gather else "")
            meaning += f"  [default: {each.default_text}]" if each.default_text else ""
            if each.kind is SWITCH:
                option = click.option(
                    f"--{each.name}/--no-{each.name}", each.field, default=None, help=meaning
                )
            else:
                option = click.option(
                    f"--{each.name}",
                    each.field,
                    multiple=bool(each.kind.gather),
                    metavar=each.kind.metavar,
                    help=meaning,
                )
            command = option(command)
        return config_option(command)

    return decorate


def read_settings(schema: type[Schema], role: str, flags: dict[str, Any]) -> tuple[Schema, dict[str, str]]:
    texts = {
        field: list(value) if isinstance(value, tuple) else [str(value)]
        for field, value in flags.items()
        if value is not None
    }
    return load(schema, role, texts, flags["config"])


def credential_options(command: Callable[..., None]) -> Any:
    """For a command that calls daemons: adds the token and TLS flags, which `open_channel` then uses."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        own = {
            name: flags.pop(name)
            for name in ("config", *(each.field for each in settings_of(CredentialSettings)))
        }
        policy.credentials = read_settings(CredentialSettings, "node", own)[0].credentials()
        command(**flags)

    return setting_options(CredentialSettings)(run)


def configured_value(role: str, name: str) -> Any:
    """What a daemon on this machine gets from the variables and the running command's --config."""
    return load_one(role, name, click.get_current_context().params["config"])
