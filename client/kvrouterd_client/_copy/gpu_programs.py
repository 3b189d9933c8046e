"""The Triton programs: unseeded XXH3-64 of bands of pages, written from the algorithm's specification.

Each 1 KiB block of a band adds a sum to eight lanes, and that sum depends only on the block's own bytes.
So `copy_and_sum` does all blocks in parallel as it copies them, and reads each byte once. `finish_digests`
then runs the short chain that scrambles the lanes between blocks.

Both take a job: a table with a row of BAND_FIELDS for each of 4 bands, then each page's address and slot.
A page's scratch words are, for each band, TAIL_WORDS for its last bytes and then 8 for each block.
"""

import numpy as np
import triton
import triton.language as tl

from kvrouterd_client._copy.job import Action
from kvrouterd_client._protocol.wire import MAX_BANDS

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME64_1 = 0x9E3779B185EBCA87
_FIRST_LANES = (
    *(0xC2B2AE3D, _PRIME64_1, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
# The secret, and the keys within it that are not aligned to a word. The places below count words.
KEYS = _SECRET + _SECRET[121:185] + _SECRET[11:75] + np.array([*_FIRST_LANES, _PRIME64_1], "<u8").tobytes()
SCRAMBLE_KEY = tl.constexpr(16)
LAST_STRIPE_KEY = tl.constexpr(24)
MERGE_KEY = tl.constexpr(32)
FIRST_LANES = tl.constexpr(40)
LENGTH_FACTOR = tl.constexpr(48)

# A band's fields: its first byte in the page, its size in bytes, and its first scratch word.
BAND_FIELDS = tl.constexpr(3)
PAGE_TABLE = tl.constexpr(3 * MAX_BANDS)
# The last 64 bytes lie in 9 words if the band's size is not a multiple of 8.
TAIL_WORDS = tl.constexpr(16)
HASH = tl.constexpr(int(Action.HASH))
GATHER = tl.constexpr(int(Action.GATHER))


@triton.jit
def _product_of_halves(words):
    return (words & 0xFFFFFFFF) * (words >> 32)


@triton.jit
def _neighbours(lanes):
    """Swaps lanes 0 and 1, 2 and 3, and so on, in each row of 8."""
    even, odd = tl.split(tl.reshape(lanes, (lanes.shape[0], 4, 2)))
    return tl.reshape(tl.join(odd, even), (lanes.shape[0], 8))


@triton.jit
def _scrambled(lanes, key):
    return (lanes ^ (lanes >> 47) ^ key) * 0x9E3779B1


@triton.jit
def _copy_units(source, target, reads, writes, UNIT_BYTES: tl.constexpr):
    """Copies a unit for each address, and returns all as words. What is not read counts as 0."""
    if UNIT_BYTES == 16:
        pair = tl.arange(0, 2)[None, :]
        source = tl.multiple_of(source.to(tl.pointer_type(tl.uint64)), 16)[:, None] + pair
        target = tl.multiple_of(target.to(tl.pointer_type(tl.uint64)), 16)[:, None] + pair
        words = tl.load(source, reads[:, None], 0)
        tl.store(target, words, writes[:, None])
    else:
        data = tl.load(source.to(tl.pointer_type(tl.uint8)), reads, 0)
        tl.store(target.to(tl.pointer_type(tl.uint8)), data, writes)
        shifts = (8 * tl.arange(0, 8)[None, :]).to(tl.uint64)
        words = tl.sum(tl.reshape(data, (data.shape[0] // 8, 8)).to(tl.uint64) << shifts, 1)
    return words


@triton.jit
def _sum_blocks(words, first_block, band_bytes, keys, scratch, BLOCKS: tl.constexpr):
    """Writes the sums of consecutive blocks, and whatever they have of the band's last 64 bytes."""
    words = tl.reshape(words, (BLOCKS, 16, 8))
    block = first_block + tl.arange(0, BLOCKS)
    stripe_in_block = tl.arange(0, 16)[None, :, None]
    lane = tl.arange(0, 8)[None, None, :]
    stripe = block[:, None, None] * 16 + stripe_in_block

    tail_word = stripe * 8 + lane - (band_bytes - 64) // 8
    in_band = stripe * 64 + lane * 8 < band_bytes
    tl.store(scratch + tail_word, words, in_band & (tail_word >= 0))

    # A stripe counts here only if at least one byte follows it.
    counts = stripe < (band_bytes - 1) // 64
    products = _product_of_halves(words ^ tl.load(keys + stripe_in_block + lane))
    sums = tl.sum(tl.where(counts, products, 0), 1) + _neighbours(tl.sum(tl.where(counts, words, 0), 1))
    places = TAIL_WORDS + block[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(scratch + places, sums, block[:, None] * 1024 < band_bytes)


# Without `do_not_specialize`, a new value could start a compilation in the middle of a load.
@triton.jit(do_not_specialize=["pages", "bands", "page_words", "segment_shift", "action"])
def copy_and_sum(
    job,
    segments,
    keys,
    scratch,
    pages,
    bands,
    page_words,
    segment_shift,
    action,
    UNIT_BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """The programs take tiles of BLOCKS blocks in turn. Every address and size is a multiple of UNIT_BYTES.

    `segments` has an address and a slot stride for each 2 ** `segment_shift` bytes of a page. A gap has 0.
    """
    origin = tl.load(job)
    band = 0
    while band < bands:
        band_start = tl.load(job + BAND_FIELDS * band)
        band_bytes = tl.load(job + BAND_FIELDS * band + 1)
        band_scratch = scratch + tl.load(job + BAND_FIELDS * band + 2)
        tiles = tl.cdiv(band_bytes, 1024 * BLOCKS)
        work = tl.program_id(0).to(tl.int64)
        while work < pages * tiles:
            page = work // tiles
            first_block = work % tiles * BLOCKS
            in_band = first_block * 1024 + tl.arange(0, 1024 * BLOCKS // UNIT_BYTES) * UNIT_BYTES
            in_page = band_start + in_band
            reads = in_band < band_bytes

            segment = in_page >> segment_shift
            base = tl.load(segments + 2 * segment, reads, 0)
            slot_stride = tl.load(segments + 2 * segment + 1, reads, 0)
            slot = tl.load(job + PAGE_TABLE + 2 * page + 1)
            in_tensor = base + slot * slot_stride + (in_page - (segment << segment_shift))
            in_pool = tl.load(job + PAGE_TABLE + 2 * page) + (in_page - origin)

            source = tl.where(action == GATHER, in_tensor, in_pool)
            target = tl.where(action == GATHER, in_pool, in_tensor)
            writes = tl.where(action == HASH, 0, base) != 0
            words = _copy_units(source, target, reads, writes, UNIT_BYTES)
            _sum_blocks(words, first_block, band_bytes, keys, band_scratch + page * page_words, BLOCKS)
            work += tl.num_programs(0)
        band += 1


@triton.jit(do_not_specialize=["pages", "page_words"])
def finish_digests(job, keys, scratch, digests, pages, page_words, PAGES: tl.constexpr, UNROLL: tl.constexpr):
    """A program takes one band of PAGES pages, with a thread for each lane."""
    band = tl.program_id(1)
    band_bytes = tl.load(job + BAND_FIELDS * band + 1)
    page = (tl.program_id(0) * PAGES + tl.arange(0, PAGES)).to(tl.int64)
    exists = (page < pages)[:, None]
    lane = tl.arange(0, 8)[None, :]
    tail = scratch + page[:, None] * page_words + tl.load(job + BAND_FIELDS * band + 2) + lane

    lanes = tl.broadcast_to(tl.load(keys + FIRST_LANES + lane), (PAGES, 8))
    key = tl.load(keys + SCRAMBLE_KEY + lane)
    sums = tail + TAIL_WORDS
    scrambles = (band_bytes - 1) // 1024
    # The loads do not depend on the lanes, so those of an unrolled step overlap.
    while scrambles >= UNROLL:
        for block in tl.static_range(UNROLL):
            lanes = _scrambled(lanes + tl.load(sums + 8 * block, exists, 0), key)
        sums += 8 * UNROLL
        scrambles -= UNROLL
    while scrambles > 0:
        lanes = _scrambled(lanes + tl.load(sums, exists, 0), key)
        sums += 8
        scrambles -= 1
    lanes += tl.load(sums, exists, 0)

    last_stripe = tl.load(tail, exists, 0)
    odd_bits = (band_bytes % 8 * 8).to(tl.uint64)
    if odd_bits > 0:
        last_stripe = (last_stripe >> odd_bits) | (tl.load(tail + 1, exists, 0) << (64 - odd_bits))
    lanes += _product_of_halves(last_stripe ^ tl.load(keys + LAST_STRIPE_KEY + lane))
    lanes += _neighbours(last_stripe)

    even, odd = tl.split(tl.reshape(lanes ^ tl.load(keys + MERGE_KEY + lane), (PAGES, 4, 2)))
    digest = tl.sum((even * odd) ^ tl.umulhi(even, odd), 1)
    digest += band_bytes.to(tl.uint64) * tl.load(keys + LENGTH_FACTOR)
    digest = (digest ^ (digest >> 37)) * 0x165667919E3779F9
    tl.store(digests + page * tl.num_programs(1) + band, digest ^ (digest >> 32), page < pages)
