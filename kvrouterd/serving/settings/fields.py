"""How a setting is declared, and how its text becomes a value."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

VARIABLE_PREFIX = "KVROUTERD_"


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` raises ValueError, and `show` gives text that `parse` accepts."""

    metavar: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str
    # Set if the setting can be repeated: makes its value from the parsed items.
    gather: Callable[[list[Any]], Any] | None = None
    # A pattern for what divides the items.
    separator: str = ","


@dataclass(frozen=True)
class Derived:
    """A default that follows from the settings declared above it."""

    text: str
    compute: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Setting:
    field: str
    name: str
    kind: Kind
    default: str | Derived | None
    meaning: str

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.name.upper().replace("-", "_")

    @property
    def default_text(self) -> str:
        return self.default.text if isinstance(self.default, Derived) else self.default or ""

    def parse(self, texts: list[str]) -> Any:
        if self.kind.gather:
            items = [item.strip() for text in texts if text for item in re.split(self.kind.separator, text)]
            return self.kind.gather([self.kind.parse(item) for item in items])
        return self.kind.parse(texts[0]) if texts else None

    def show(self, value: Any) -> str:
        if value is None:
            return ""
        if self.kind.gather:
            return ",".join(map(self.kind.show, value.items() if isinstance(value, dict) else value))
        return self.kind.show(value)


def setting(kind: Kind, default: str | Derived | None, meaning: str, name: str = "") -> Any:
    """A field of a schema. Its flag is `name`, or else the field's own name. The default is as typed."""
    return dataclasses.field(metadata={"setting": (name, kind, default, meaning)})


def settings_of(schema: Any) -> list[Setting]:
    found = []
    for field in dataclasses.fields(schema):
        name, *rest = field.metadata["setting"]
        found.append(Setting(field.name, name or field.name.replace("_", "-"), *rest))
    return found


def repeated(kind: Kind, separator: str = ",") -> Kind:
    """Gives a tuple."""
    return dataclasses.replace(kind, gather=tuple, separator=separator)


def keyed(key: Kind, value: Kind) -> Kind:
    """Repeatable KEY=VALUE. Gives a dict."""
    metavar = f"{key.metavar}={value.metavar}"

    def parse(text: str) -> tuple[Any, Any]:
        left, equals, right = text.rpartition("=")
        if not equals:
            raise ValueError(f"{text!r} is not {metavar}")
        return key.parse(left.strip()), value.parse(right.strip())

    def gather(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        keys = [each for each, _ in pairs]
        if twice := [each for each in keys if keys.count(each) > 1]:
            raise ValueError(f"{key.show(twice[0])!r} is given twice")
        return dict(pairs)

    return Kind(metavar, parse, lambda pair: f"{key.show(pair[0])}={value.show(pair[1])}", gather)


def choice(*words: str) -> Kind:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{text!r} is not one of {', '.join(words)}")
        return text.lower()

    return Kind("|".join(words), parse)


def suggestion(unknown: str, known: Collection[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(unknown, known, n=1, cutoff=cutoff)
    return f": did you mean {close[0]}?" if close else ""
