"""Matrix products: `plan_products` chooses an instruction and layouts for each, and `lower_gemm` later emits it."""

from glasstile.passes.gemm.lower import lower_gemm, lower_wait
from glasstile.passes.gemm.plan import MmaPlan
from glasstile.passes.gemm.planning import plan_products

__all__ = ["MmaPlan", "lower_gemm", "lower_wait", "plan_products"]
