"""The exact size of a cache before it exists, and the most visual tokens that a budget allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from salicache.errors import BudgetError, InputError
from salicache.geometry import Geometry
from salicache.options import BITS, Options

KEY_GROUP = 64  # the most tokens that share a key channel's range
_FEWER_FRAMES = " Fewer frames have fewer markers; --frames auto, or fit_video in Python, chooses how many."
_RANGE_BYTES = 4  # an offset and a step, in float16


@dataclass(frozen=True)
class TokenCounts:
    """The new tokens of one prompt that stay in the cache."""

    text: int  # with markers and still images
    visual: int
    videos: int = 1


def key_groups(tokens: int) -> tuple[int, int]:
    """The number of groups that share a key range, and the tokens in each; the last is padded to that size."""
    groups = -(-tokens // KEY_GROUP)
    return groups, -(-tokens // groups)


def tiers(rows: Sequence[TokenCounts], options: Options) -> list[tuple[int, int]]:
    """(bits, tokens) of each block of a packed batch, widest first. A row never gets fewer bits than it would alone."""
    reach = dict.fromkeys(BITS, 0)
    for row in rows:
        ends = [math.ceil(share * row.visual - 1e-6) for share in accumulate(share for _, share in options.bits)]
        # The first token draws a large part of all attention, and its values are outliers.
        wanted = [(16, min(1, row.text)), (options.text_bits, row.text)]
        wanted += [(bits, row.text + end) for (bits, _), end in zip(options.bits, ends, strict=True)]
        for bits, end in wanted:
            reach[bits] = max(reach[bits], end)
    edges = [0, *accumulate(reach.values(), max)]
    return [(bits, high - low) for bits, low, high in zip(BITS, edges, edges[1:], strict=False) if high > low]


@dataclass(frozen=True)
class CacheSizer:
    """Sizes the cache of one call."""

    geometry: Geometry
    options: Options
    element_bytes: int = 2  # of an unpacked cache
    copies: int = 1  # of each row, for beams and repeated samples
    answer_tokens: int = 0
    held_bytes: int = 0  # already in the cache
    held_tokens: int = 0

    def tokens(self, rows: Sequence[TokenCounts]) -> int:
        longest = max(row.text + row.visual for row in rows)
        return self.held_tokens + len(rows) * self.copies * (longest + self.answer_tokens)

    def bytes(self, rows: Sequence[TokenCounts]) -> int:
        geometry = self.geometry
        if not (self.options.bits and any(row.videos for row in rows)):
            plain = self.tokens(rows) - self.held_tokens
            return self.held_bytes + plain * geometry.kv_bytes_per_token // 2 * self.element_bytes
        head = self.answer_tokens * 4 * geometry.head_dim
        for bits, tokens in tiers(rows, self.options):
            if bits == 16:
                head += tokens * 4 * geometry.head_dim
                continue
            if geometry.head_dim % 4:
                raise InputError(f"A head size of {geometry.head_dim} cannot be packed; leave bits unset.")
            groups, size = key_groups(tokens)
            head += 2 * groups * size * geometry.head_dim * bits // 8
            head += (groups * geometry.head_dim + groups * size) * _RANGE_BYTES
        return self.held_bytes + head * geometry.kv_heads * geometry.layers * len(rows) * self.copies

    def allows(self, rows: Sequence[TokenCounts]) -> bool:
        return self._refusal(rows) is None

    def fit(self, rows: list[TokenCounts]) -> list[TokenCounts]:
        """The rows, with the visual tokens that each may keep. The longest are cut first, since a batch is padded."""

        def cut(length: int) -> list[TokenCounts]:
            return [replace(row, visual=min(row.visual, max(row.videos, length - row.text))) for row in rows]

        low, high = 0, max(row.text + row.visual for row in rows)
        if self.allows(rows):
            return rows
        if refusal := self._refusal(cut(low)):
            raise refusal
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.allows(cut(middle)) else (low, middle)
        return cut(low)

    def _refusal(self, rows: Sequence[TokenCounts]) -> BudgetError | None:
        for budget, size, unit in (
            (self.options.kv_budget, self.bytes, "bytes"),
            (self.options.token_budget, self.tokens, "tokens"),
        ):
            if budget is not None and (least := size(rows)) > budget:
                parts = ["the cache so far"] if self.held_tokens else []
                parts += ["the text and markers", *(["one token of each video"] if any(r.videos for r in rows) else [])]
                parts += [f"{self.answer_tokens} tokens to come"] if self.answer_tokens else []
                has_markers = any(row.videos and row.text > self.geometry.marker_tokens(1) for row in rows)
                advice = _FEWER_FRAMES if has_markers and self.geometry.markers_per_frame else ""
                return BudgetError(
                    f"A budget of {budget} {unit} is too small for {', '.join(parts)}; "
                    f"the least that works is {least} {unit}.{advice}",
                    least,
                    unit,
                )
        return None
