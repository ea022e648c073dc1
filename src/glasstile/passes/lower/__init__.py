"""From tile operations to what each thread executes."""

from glasstile.passes.lower.threads import lower_to_threads

__all__ = ["lower_to_threads"]
