"""What a connector tells gateways about its engine."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from kvrouterd_client._protocol.arguments import integer, text
from kvrouterd_client._protocol.generated import common_pb2

ROLES = ("", "prefill", "decode")
MAX_REPORT_BYTES = 64 << 10


@dataclass(frozen=True, kw_only=True)
class HashRecipe:
    """How an engine turns tokens into page hashes. The defaults describe `page_hashes`."""

    page_tokens: int
    """The tokens of one stored page, which goes by the last of its hashes."""
    test_hash: bytes
    """The engine's own second hash of the tokens 0, 1, 2 and so on, by which gateways check the recipe."""
    engine: str = "kvrouterd"
    algorithm: str = "sha256"
    first_parent: bytes = b""
    block_tokens: int = 0
    """The tokens of one hash, if that is fewer than a page's."""
    lookahead: bool = False
    """Whether a hash also covers the token after its block."""


def engine_report(
    recipe: HashRecipe, served_names: Sequence[str], rank: int, adapters: Mapping[str, str], **texts: str
) -> common_pb2.EngineReport:
    if not isinstance(recipe, HashRecipe):
        raise ValueError(f"recipe must be a HashRecipe, not {type(recipe).__name__}")
    if not isinstance(served_names, list | tuple):
        raise ValueError("served_names must be a list of strings")
    if not isinstance(adapters, Mapping):
        raise ValueError("adapters must map each name to a version")
    try:
        message = common_pb2.HashRecipe(**asdict(recipe))
    except TypeError as error:
        raise ValueError(f"a field of the recipe has the wrong type: {error}") from None
    message.block_tokens = recipe.block_tokens or recipe.page_tokens
    report = common_pb2.EngineReport(
        served_names=[text("a served name", name) for name in served_names],
        rank=integer("rank", rank, minimum=0),
        recipe=message,
        adapters={text("an adapter", name): text("its version", each) for name, each in adapters.items()},
    )
    for name, value in texts.items():
        setattr(report, name, text(name, value))
    check_report(report)
    return report


def check_report(report: common_pb2.EngineReport) -> None:
    recipe = report.recipe
    if (
        not 0 < recipe.block_tokens <= recipe.page_tokens <= 1 << 20
        or recipe.page_tokens % recipe.block_tokens
    ):
        raise ValueError("a recipe's page_tokens must be a multiple of its block_tokens, from 1 to 2**20")
    if report.role not in ROLES:
        raise ValueError(f"role must be one of {ROLES}, not {report.role[:80]!r}")
    if report.ByteSize() > MAX_REPORT_BYTES:
        raise ValueError(f"an engine's report exceeds {MAX_REPORT_BYTES} bytes")
