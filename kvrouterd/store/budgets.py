"""What pages count against: the pool that they are in, and their tenant's quota."""

from kvrouterd.store.allocator import Allocator
from kvrouterd.store.eviction import EvictionOrder
from kvrouterd.store.table import PageTable
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.wire import POOL_SHIFT


class Region:
    """One pool's space. A page is in one region at a time."""

    def __init__(self, table: PageTable, number: int, tier: common_pb2.Tier, capacity_bytes: int) -> None:
        self.number, self.tier, self.capacity_bytes = number, tier, capacity_bytes
        self.start = number << POOL_SHIFT
        self.allocator = Allocator(self.start, self.start + capacity_bytes)
        self.order = EvictionOrder(table, lambda: table.offset >> POOL_SHIFT == number)
        self.claimed_bytes = self.kept_pages = self.evicted_pages = self.spilled_pages = 0
        self.evicted_bytes = self.moved_bytes = 0
        # Kept free by moving pages to a lower tier, so that a new page seldom has to wait for that.
        self.headroom_bytes = 0
        # The size of every page that it has had: 0 before the first, and None once two have differed.
        self.page_bytes: int | None = 0

    def is_mixed_with(self, page_bytes: int) -> bool:
        """With one page size, every hole fits a page and nothing has to move."""
        return self.page_bytes not in (0, page_bytes)

    @property
    def free_bytes(self) -> int:
        return self.allocator.free_bytes

    @property
    def is_disk(self) -> bool:
        return self.tier == common_pb2.TIER_DISK


class Quota:
    """The most memory that one tenant's pages may take. Past it, they evict each other."""

    def __init__(self, table: PageTable, number: int, limit_bytes: int) -> None:
        self.number, self.limit_bytes = number, limit_bytes
        self.used_bytes = self.claimed_bytes = 0
        self.order = EvictionOrder(table, lambda: table.quota == number)
