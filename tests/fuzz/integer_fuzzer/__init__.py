"""Programs of integer arithmetic, indices and loop counts, and a reference that runs them on Python's own integers."""

from integer_fuzzer.checking import Verdict, check
from integer_fuzzer.programs import generate

__all__ = ["Verdict", "check", "generate"]
