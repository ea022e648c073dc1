"""Which engine makes each load: a producer warp by TMA, or the consumers by `cp.async` or through registers."""
