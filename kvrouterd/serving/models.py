"""What people call the models that engines register."""

from collections.abc import Iterable, Mapping

from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD

# The client's records of handoffs, and what a vLLM worker registers until it learns its model.
_INTERNAL_MODELS = ("handoff records", "vllm@starting")


def is_internal(identity: Mapping[str, str]) -> bool:
    return identity.get("model") in _INTERNAL_MODELS or EVENT_HASH_FIELD in identity


def without_revision(model: str) -> str:
    return model.rpartition("@")[0] or model


def names_for(model: str, served_names: Iterable[str]) -> set[str]:
    """As registered or as served, each with or without the revision."""
    bare = without_revision(model)
    return {name + end for name in (bare, *served_names) for end in ("", model[len(bare) :])}
