"""What a request costs in the pool."""

from dataclasses import dataclass

from kvrouterd_client._layout.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one rank stores for a request: `bytes_per_request`, and `bytes_per_token` for each token."""

    domain: str
    bytes_per_token: float
    """Of the groups that keep every page."""
    bytes_per_request: int
    """Of the windowed and snapshot groups, whose size does not grow with the prompt."""


def footprint(layout: Layout) -> Footprint:
    per_page = per_request = 0
    for group, spec in zip(layout.groups, layout.specs, strict=True):
        if group.keeps_every_page:
            per_page += spec.page_bytes
        else:
            per_request += spec.page_bytes * (
                layout.pages_in(group.window_tokens - 1) if group.window_tokens else 1
            )
    return Footprint(
        domain=layout.identity["domain"],
        bytes_per_token=per_page / layout.page_tokens,
        bytes_per_request=per_request,
    )
