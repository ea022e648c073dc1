"""What the tests of the normal form share: two spellings of a program must give the same instructions."""

import collections
import re

import glasstile as gt

FAST = {"gt.fast_math": True}
# The instructions that decide a kernel's speed. Integer arithmetic and moves vary with the order of the operands.
_COUNTED = re.compile(
    r"\b(wgmma\.\w+|mma\.sync|cp\.[\w.]+|mbarrier\.\w+|bar\.\w+|barrier\.\w+|setmaxnreg|shfl|ldmatrix|stmatrix"
    r"|(?:ld|st|red|atom)\.(?:global|shared|local)|(?:ex2|fma|mul|add|sub|max|selp|cvt)\.[\w.]*?f(?:16|32)\w*)"
)


def counted(kernel):
    """How often each costly instruction stands in the PTX. A fused multiply-add costs what an addition does."""
    return collections.Counter(_COUNTED.findall(kernel.stages["ptx"].replace("fma.rn.f32", "add.f32")))


def instructions(func, chip="sm_90a", **options):
    return counted(gt.compile(func, target=f"sim:{chip}", **options))


def said(kernel):
    """The codes of a kernel's remarks."""
    return {each.code for each in kernel.remarks}


def codes(func, chip="sm_90a", **options):
    return said(gt.compile(func, target=f"sim:{chip}", **options))
