"""Where settings come from: flags first, then variables, then the file, then the defaults."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvrouterd.errors import SettingsError
from kvrouterd.serving.settings.fields import VARIABLE_PREFIX, Derived, Setting, settings_of, suggestion
from kvrouterd.serving.settings.schema import SCHEMAS

log = logging.getLogger(__name__)

Schema = TypeVar("Schema")

CONFIG_VARIABLE = f"{VARIABLE_PREFIX}CONFIG"
# Kubernetes sets these for each service whose name starts with ours.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT.*|PORT|PORT_\d+_.*)")


class _Given(NamedTuple):
    texts: list[str]
    origin: str


def load(
    schema: type[Schema], role: str, flags: Mapping[str, list[str]], config: Path | None
) -> tuple[Schema, dict[str, str]]:
    """Returns the settings, and by field where each came from. `role` names a table of the file."""
    values, origins = _resolve(settings_of(schema), role, flags, config)
    return schema(**values), origins


def load_one(role: str, name: str, config: Path | None) -> Any:
    """One of a daemon's settings, whether or not the others would let it start."""
    (wanted,) = (each for each in settings_of(SCHEMAS[role]) if each.name == name)
    return _resolve([wanted], role, {}, config)[0][wanted.field]


def _resolve(
    settings: list[Setting], role: str, flags: Mapping[str, list[str]], config: Path | None
) -> tuple[dict[str, Any], dict[str, str]]:
    in_file = read_file(config)[role] if config else {}
    values: dict[str, Any] = {}
    origins = {}
    for each in settings:
        given = None
        if texts := flags.get(each.field):
            given = _Given(texts, f"--{each.name}")
        elif text := os.environ.get(each.variable, "").strip():
            given = _Given([text], each.variable)
        if given := given or in_file.get(each.name):
            values[each.field] = _parse(each, given)
        elif isinstance(each.default, Derived):
            values[each.field] = each.default.compute(values)
        else:
            values[each.field] = each.parse([] if each.default is None else [each.default])
        origins[each.field] = given.origin if given else "default"
    return values, origins


def read_file(path: Path) -> dict[str, dict[str, _Given]]:
    """By role, what the file sets. A key outside the tables is for each role that has it. All are checked."""
    try:
        data = path.read_bytes()
        document = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f"{path} is not TOML: {error}. Each line is `key = value`, with plain ASCII spaces and straight "
            'quotes around every size, time, address and path, as in host-pool = "8GiB"'
        ) from None
    known = {role: {each.name: each for each in settings_of(schema)} for role, schema in SCHEMAS.items()}
    tables = {role: document.pop(role) for role in known if isinstance(document.get(role), dict)}
    found: dict[str, dict[str, _Given]] = {role: {} for role in known}
    for table, entries in (("", document), *tables.items()):
        roles, seen = [table] if table else list(known), set()
        for key, value in entries.items():
            name, origin = key.replace("_", "-"), f"{f'[{table}] ' if table else ''}{key} in {path}"
            if not (owners := [role for role in roles if name in known[role]]):
                others = [f": it belongs in [{role}]" for role in known if name in known[role]]
                names = [*known, *(each for role in roles for each in known[role])]
                raise SettingsError(
                    f"unknown key {origin}{others[0] if others else suggestion(name.lower(), names)}"
                )
            if name in seen:
                raise SettingsError(f"{origin} is given twice")
            seen.add(name)
            for role in owners:
                found[role][name] = _Given(_texts(value, known[role][name], origin), origin)
                _parse(known[role][name], found[role][name])
    return found


def check_variables() -> None:
    """A near miss is an error. Any other stranger may be meant for an engine in the same environment."""
    known = {CONFIG_VARIABLE, *(each.variable for schema in SCHEMAS.values() for each in settings_of(schema))}
    for name in sorted(os.environ.keys() - known):
        if name.startswith(VARIABLE_PREFIX) and not _SERVICE_LINK.fullmatch(name):
            if hint := suggestion(name, known, cutoff=0.9):
                raise SettingsError(f"unknown variable {name}{hint}")
            log.warning("%s is not a setting, and is ignored", name)


def _texts(value: Any, each: Setting, origin: str) -> list[str]:
    if isinstance(value, dict) and "=" in each.kind.metavar:
        return [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list) and each.kind.gather else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise SettingsError(f"{origin}: it takes {each.kind.metavar or 'true or false'}, not a list or table")
    return [str(item).strip() for item in items]


def _parse(each: Setting, given: _Given) -> Any:
    try:
        return each.parse(given.texts)
    except ValueError as error:
        raise SettingsError(f"{given.origin}: {error}") from None
