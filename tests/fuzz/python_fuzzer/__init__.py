"""Random kernels in ordinary Python, and their results when plain Python runs them. See tools/fuzz_python.py."""

from python_fuzzer.checking import Verdict, check
from python_fuzzer.programs import generate

__all__ = ["Verdict", "check", "generate"]
