"""Which objects are over the store's size, age or quotas. No I/O and no clock."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from kvrouterd.pools.objects.bucket import Listed
from kvrouterd.pools.objects.format import Key, name_digest

# The event loop gets a turn after so many objects, which take about 2 ms.
_STEP_OBJECTS = 512


@dataclass(frozen=True)
class Limits:
    """Every node applies them to the whole store, so the strictest node's hold."""

    size_bytes: int
    age_s: float
    # By tenant. It is asked each time, since quotas change while the node runs.
    quota_bytes: Callable[[], Mapping[str, int]]

    async def excess(self, listing: Sequence[Listed], now_unix_s: float) -> list[str]:
        """The oldest go. A page that is still in use is written again at its next use."""
        quotas = {name_digest(tenant): limit for tenant, limit in self.quota_bytes().items()}
        tenant_bytes: Counter[str] = Counter()
        total_bytes, excess = 0, []
        for number, each in enumerate(
            sorted(listing, key=attrgetter("written_unix_s", "name"), reverse=True), 1
        ):
            if not number % _STEP_OBJECTS:
                await asyncio.sleep(0)
            if not (key := Key.parse(each.name)):
                continue
            tenant_bytes[key.tenant_digest] += each.size_bytes
            is_over_quota = tenant_bytes[key.tenant_digest] > quotas.get(key.tenant_digest, self.size_bytes)
            total_bytes += 0 if is_over_quota else each.size_bytes
            if (
                is_over_quota
                or total_bytes > self.size_bytes
                or now_unix_s - each.written_unix_s > self.age_s
            ):
                excess.append(each.name)
        return excess
