"""Random kernels with the loops that people write, and their results in NumPy. See tools/fuzz_loops.py."""

from loop_fuzzer.checking import CODES, Verdict, check
from loop_fuzzer.programs import generate

__all__ = ["CODES", "Verdict", "check", "generate"]
