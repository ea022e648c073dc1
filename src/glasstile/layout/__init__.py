"""Who holds each element of a fragment, and where each element of a tile lies in memory."""

from glasstile.layout.fit import fit, fit_owners
from glasstile.layout.fragment import Digit, Layout, blocked, replicated, slot, thread
from glasstile.layout.memory import Mapped, Swizzled, swizzle_address
from glasstile.layout.requests import AnySwizzle, make_linear_layout, make_swizzled_layout

__all__ = [
    "AnySwizzle",
    "Digit",
    "Layout",
    "Mapped",
    "Swizzled",
    "blocked",
    "fit",
    "fit_owners",
    "make_linear_layout",
    "make_swizzled_layout",
    "replicated",
    "slot",
    "swizzle_address",
    "thread",
]
