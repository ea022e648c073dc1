"""A wrong program is refused at its own line."""

import traceback

import pytest
from language_helpers import execute, in_kernel, refused

import glasstile as gt
import glasstile.language as T
from glasstile.language.tracer import limits

# The kind, words of the message, and the kernel's lines with "|" between them.
MISTAKES = [
    ("scope", "compile-time", "x = 0|if tx < 3:|  x = 1|I[tx] = x # here"),
    ("scope", "compile-time", "if tx < 3:|  x = 1|else:|  x = 2|I[tx] = x # here"),
    ("scope", "compile-time", "x = 0|if tx < 3:|  x = 1|if tx > 9:|  x = 1|I[tx] = x # here"),
    ("scope", "carry over", "x = 0|for i in range(4):|  x += 1 # here"),
    ("scope", "carry over", "x = 0.0|for i in range(4):|  x = x + A[i] # here"),
    ("scope", "carry over", "at = tx|for i in range(4):|  A[at] = 0|  at += 1 # here"),
    ("scope", "carry over", "a, b = s, f|for i in range(4):|  a, b = b, a # here"),
    ("scope", "carry over", "i = 0|while i < n:|  i += 1 # here"),
    ("scope", "ended with it", "x = A[0]|if tx < 3:|  x = A[1]|A[2] = x # here"),
    ("scope", "ended with it", "for i in range(4):|  A[i] = 0|I[0] = i # here"),
    ("scope", "outside the block", "kept = []|for i in range(4):|  kept.append(i)|I[0] = kept[0] # here"),
    ("scope", "container", "counts = [0]|for i in range(4):|  counts[0] += 1 # here"),
    ("out_of_bounds", "index 64", "A[64] = 0 # here"),
    ("out_of_bounds", "index -65", "A[0] = A[-65] # here"),
    ("out_of_bounds", "`s`", "s[tx, 32] = 0 # here"),
    ("out_of_bounds", "`s`", "T.copy(f, s[1, 0]) # here"),
    ("rank", "2 indices", "M[0] = 0 # here"),
    ("rank", "3 variables", "for i, j, k in T.Parallel(4, 4): # here|  A[i] = 0"),
    ("scope", "T.alloc_var", "A[0] = T.float32() # here"),
    ("type", "`/`", "I[0] = tx / 2 # here"),
    ("type", "tile", "f += 1 # here"),
    ("type", "tile", "A[0] = A[0:4] * 2 # here"),
    ("type", "float", "A[A[0]] = 1 # here"),
    ("type", "T.fill", "A[0:4] = 0 # here"),
    ("type", "bit operations", "A[0] = A[1] & 1 # here"),
    ("type", "32 bits", "M[0, 0] = T.reinterpret(I[0], 'float16') # here"),
    ("type", "between numbers", "T.clear(s if tx < 3 else f) # here"),
    ("type", "atomics", "T.atomic_add(m[0], 1) # here"),
    ("type", "old values", "T.atomic_add(A[0], m, return_prev=True) # here"),
    ("type", "fragment", "T.gemm(s, s, T.alloc_shared((32, 32), 'float32')) # here"),
    ("type", "barrier", "T.barrier_wait(s, 0) # here"),
    ("type", "needs a barrier", "T.tma_copy(M[0, 0], s) # here"),
    ("value", "zero", "I[0] = tx // 0 # here"),
    ("value", "shifted", "I[0] = tx << 32 # here"),
    ("value", "`dim`", "T.reduce_sum(f, m, dim=2) # here"),
    ("value", "warpgroups", "with T.ws(1): # here|  A[0] = 0"),
    ("value", "whole warps", "T.sync_threads(1, 48) # here"),
    ("dtype", "float16", "T.alloc_shared(4, 'fp16') # here"),
    ("dtype", "narrower", "T.reinterpret(I[0], T.int4) # here"),
    ("unsupported", "no rounding", "I[0] = T.cast(A[0], 'int32', round='rs', rbits=tx) # here"),
    ("value", "rounding mode", "M[0, 0] = T.cast(A[0], 'float16', round='up') # here"),
    ("value", "rbits", "M[0, 0] = T.cast(A[0], 'float16', round='rs') # here"),
    ("value", "`sat`", "M[0, 0] = T.cast(A[0], 'float16', sat='no') # here"),
    ("value", "already", "T.annotate_safe_value({I: 1})|T.annotate_safe_value({I: 2}) # here"),
    (
        "unsupported",
        "C function",
        "d = T.create_tma_descriptor(7, 1, A, 64, 4, 32, 1, 0, 0, 0, 0)|T.call_extern('f', d) # here",
    ),
    ("value", "`batch`", "T.reduce_sum(f, m, batch=0) # here"),
    (
        "value",
        "reducer_init",
        "r = T.alloc_reducer(1, 'float32')|for i in T.Parallel(8):|  T.reducer_update(r[0], i) # here",
    ),
    ("value", "divide", "T.PartialFragment(32, lambda i, copy: copy, replicate=8, combine=3) # here"),
    ("dtype", "sub-byte", "T.alloc_reducer(1, 'int4') # here"),
    ("dtype", "float32", "T.reduce_bitor(f, m) # here"),
    ("type", "64 bits", "T.make_tensor(I[0], 4) # here"),
    ("unknown_name", "Blackwell", "T.alloc_tcgen05_smem_desc() # here"),
    ("dtype", "one type", "T.gemm(s, T.alloc_shared((32, 32), 'bfloat16'), f) # here"),
    ("shape", "(64, 64)", "T.copy(M, s) # here"),
    ("shape", "same extents", "T.copy(M[0, 0:32], s) # here"),
    ("shape", "moves 32", "T.copy(m, A[0:20]) # here"),
    ("shape", "moves 32", "T.copy(A[0:20], m) # here"),
    ("shape", "moves 32", "T.copy(A[0:40], m) # here"),
    ("shape", "only 1 dimensions", "T.copy(s, A[0]) # here"),
    ("shape", "transpose", "T.gemm(s, T.alloc_shared((16, 32), 'float16'), f) # here"),
    ("shape", "reducing", "T.reduce_sum(f, T.alloc_fragment(8, 'float32')) # here"),
    ("slice", "step", "T.copy(A[0:64:2], m) # here"),
    ("view", "size", "T.reshape(s, (32, 16)) # here"),
    ("layout", "one place", "T.annotate_layout({A: lambda i: [i // 2 + i // 63 * 32]}) # here"),
    ("race", "`j`", "for i, j in T.Parallel(32, 32):|  m[i] = m[i] * 2 + f[i, j] # here"),
    ("race", "`j`", "for i, j in T.Parallel(32, 32):|  m[i] = f[i, j] # here"),
    ("race", "`j`", "for i, j in T.Parallel(32, 32):|  if f[i, j] > m[i]:|    m[i] = f[i, j] # here"),
    ("race", "`j`", "for i, j in T.Parallel(32, 32):|  m[i] += f[i, j] # here|  f[i, j] = m[i]"),
    ("inside_parallel", "", "for i in T.Parallel(4):|  T.gemm(s, s, f) # here"),
    ("inside_parallel", "", "for i in T.Parallel(4):|  T.sync_threads() # here"),
    ("control_flow", "thread_return", "if tx < 3:|  return # here"),
    ("control_flow", "while True", "while True: # here|  A[0] = 0"),
    ("control_flow", "no order", "for i in T.Parallel(4):|  if i > n:|    break # here"),
    ("control_flow", "compile time", "for i in [1, 2]:|  if i > n:|    break # here"),
    ("control_flow", "T.macro", "I[0] = sum(T.serial(4)) # here"),
    ("run_time_value", "T.macro", "I[0] = sorted([tx, n])[0] # here"),
    ("run_time_value", "buffer", "for i in range(2):|  I[i] = [3, 4][i] # here"),
    ("run_time_value", "compile time", "T.alloc_shared((n,), 'float32') # here"),
    ("launch", "another", "with T.Kernel(1): # here|  A[0] = 0"),
    ("unknown_name", "T.alloc_shared", "T.aloc_shared(4, 'int32') # here"),
    ("python", "NameError", "A[0] = missing # here"),
    ("python", "ZeroDivisionError", "A[0] = 1 // 0 # here"),
    ("python", "TypeError", "T.copy(s) # here"),
    ("assertion", "too small", "assert s.shape[0] > 32, 'too small' # here"),
    ("limit", "shared buffer", "T.alloc_shared((1 << 20, 1 << 20), 'int8') # here"),
    ("limit", "unrolled", "for i in T.unroll(1000):|  for j in T.unroll(1000): # here|    A[0] = 0"),
    ("limit", "iterations", "for i, j in T.Parallel(1 << 20, 1 << 20): # here|  A[0] = 0"),
    ("limit", "compile-time loops", "import itertools|for i in itertools.count(): # here|  pass"),
    ("limit", "compile-time loops", "k = 1|while k: # here|  pass"),
    ("limit", "compile-time loops", "items = [i for i in range(1 << 40)] # here"),
    ("limit", "macros", "@T.macro|def again():|  again() # here|again()"),
]


@pytest.mark.parametrize(("kind", "words", "lines"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_refused_at_its_line(tmp_path, kind, words, lines):
    with refused(kind, words):
        execute(tmp_path, in_kernel(lines.replace("|", "\n")))


FUNCTIONS = [
    ("parameter", "def main(A): # here|  pass"),
    ("limit", "def main(A: T.Tensor(4)):|  with T.Kernel(1, threads=2048): # here|    A[0] = 0"),
    ("limit", "def main(A: T.Tensor(4)):|  with T.Kernel(1, 70000): # here|    A[0] = 0"),
    ("outside_kernel", "def main(A: T.Tensor(4)):|  A[0] = 0 # here"),
    ("run_time_value", "def main(A: T.Tensor(4, 'int32')):|  with T.Kernel(A[0]): # here|    A[0] = 0"),
    ("scope", "def main(A: T.Tensor(4)):|  with T.Kernel(1):|    s = T.alloc_shared(4, 'float32')|    T.clear(s)|"
     "  with T.Kernel(1):|    T.copy(s, A) # here"),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "lines"), FUNCTIONS)
def test_a_mistake_outside_a_kernel_is_refused_at_its_line(tmp_path, kind, lines):
    with refused(kind):
        execute(tmp_path, "@T.prim_func\n" + lines.replace("|", "\n"))


def test_too_many_statements_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STATEMENTS", 100)
    with refused("limit", "statements"):
        execute(tmp_path, in_kernel("for i in list(range(200)):\n  A[0] = i # here"))


def test_an_error_in_a_macro_shows_its_caller_and_no_compiler_frames(tmp_path):
    with pytest.raises(gt.CompileError) as caught:
        execute(tmp_path, in_kernel("@T.macro\ndef inner():\n  A[99] = 0\ninner()"))
    assert [where.text for where in caught.value.locations] == ["A[99] = 0", "inner()"]
    shown = "".join(traceback.format_exception(caught.value))
    assert shown.count("glasstile/language") == 1 and "During handling" not in shown


def test_an_unknown_name_is_still_a_missing_attribute():
    assert not hasattr(T, "alloc_tcgen05_smem_desc")


def test_a_run_time_slice_length_leaves_a_remark(tmp_path):
    main = execute(tmp_path, in_kernel("tile = T.alloc_shared(32, A.dtype)\nT.copy(A[0:n], tile) # here"))["main"]
    (found,) = [each for each in gt.compile(main, target="sim").remarks if each.code == "bounded-copy"]
    assert found.slow and found.locations[0].text.endswith("# here")
