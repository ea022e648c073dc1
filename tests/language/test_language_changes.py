"""A kernel follows the Python around it: changed globals and objects, late annotations, and edited files."""

import numpy as np
import pytest
from language_helpers import execute, refused

import glasstile as gt
import glasstile.language as T

MODULE = """
import dataclasses, functools, sys, types
TRACES = []
{start}
@gt.jit(target="sim")
def eager(X, given=None):
    X: T.Tensor(1, "float32")
    with T.Kernel(1, threads=1):
        TRACES.append(1)
        X[0] = {value}
@gt.jit(target="sim")
def factory(given=None):
    TRACES.append(1)
    @T.prim_func
    def main(X: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=1):
            X[0] = {value}
    return main
"""
HOLDER = "class C:|  n = 1|  def get(self):|    return self.n|  @property|  def p(self):|    return self.n|c = C()"
MODULE_OBJECT = "m = types.ModuleType('settings')|m.N = 1"
# What there is at first, what the kernel stores, and what changes that from 1 to 2. The kernel is given `arg`.
CHANGES = [
    ("N = 1", "N", "N = 2"),
    ("N = [[1]]", "N[0][0]", "N[0][0] = 2"),
    ("N = [1]", "len(N)", "N.append(0)"),
    ("N = [1] * 100", "max(N)", "N[70] = 2"),
    ("N = {'a': 1}", "N.get('b', 1)", "N['b'] = 2"),
    ("N = {'a': 1}", "N.get('b', 1)", "N.clear(); N['b'] = 2"),
    ("N = {'a': 1, 'b': 2}", "list(N.values())[0]", "N['a'] = N.pop('a')"),
    ("N = {5}", "len(N)", "N.add(6)"),
    ("N = np.ones(3)", "N[1]", "N[1] = 2"),
    ("N = np.ones(1)", "N.shape[0]", "N = np.ones(2)"),
    ("N = 0.0", "1 + np.signbit(N)", "N = -0.0"),
    ("N = 1|def f():|  return N", "f()", "N = 2"),
    ("def f():|  return 1", "f()", "f = lambda: 2"),
    ("def f(n=[1]):|  return n[0]", "f()", "f.__defaults__[0][0] = 2"),
    ("N = 1|@T.macro|def f():|  return N", "f()", "N = 2"),
    ("N = 1|f = functools.partial(lambda k: N * k, 1)", "f()", "N = 2"),
    ("def make():|  n = 1|  def put(k):|    nonlocal n|    n = k|  return (lambda: n), put|f, put = make()",
     "f()", "put(2)"),
    (HOLDER, "c.n", "C.n = 2"),
    (HOLDER, "c.get()", "c.n = 2"),
    (HOLDER, "c.get()", "c.get = lambda: 2"),
    (HOLDER, "c.p", "c.n = 2"),
    (HOLDER, "C().get()", "C.n = 2"),
    (HOLDER, "getattr(c, 'm', 1)", "c.m = 2"),
    (HOLDER + "|f = c.get", "f()", "c.n = 2"),
    (HOLDER + "|c.me = c|f = lambda o: o.me.me.n", "f(c)", "c.n = 2"),
    (MODULE_OBJECT, "m.N", "m.N = 2"),
    (MODULE_OBJECT + "|arg = m", "given.N", "m.N = 2"),
    ("N = 1|arg = lambda: N", "given()", "N = 2"),
    ("N = 1|arg = [lambda: N]", "given[0]()", "N = 2"),
    (HOLDER + "|arg = {'c': c}", "given['c'].get()", "c.n = 2"),
    (HOLDER + "|arg = C", "given.n", "C.n = 2"),
    (HOLDER + "|arg = c.get", "given()", "c.n = 2"),
    ("arg = [[[[[[[[[1]]]]]]]]]", "np.sum(given)", "arg[0][0][0][0][0][0][0][0][0] = 2"),
    ("@dataclasses.dataclass|class D:|  k: int = 0|  def get(self):|    return N|N, arg = 1, D()",
     "given.get()", "N = 2"),
    ("arg = types.SimpleNamespace(inner=types.SimpleNamespace(n=1))", "given.inner.n", "arg.inner = type(arg)(n=2)"),
    ("import enum|class E(enum.Enum):|  A = 1|  B = 2|N = E.A", "N.value", "N = E.B"),
    ("import fractions|N = fractions.Fraction(1)", "float(N)", "N = fractions.Fraction(2)"),
    ("import collections|N = collections.namedtuple('P', 'a')([1])", "N.a[0]", "N.a[0] = 2"),
    ("import argparse|N = argparse.Namespace(n=1)", "vars(N)['n']", "N.n = 2"),
    ("import os|os.environ.pop('TEST_GAIN', 0)", "int(os.getenv('TEST_GAIN', 1))", "os.environ['TEST_GAIN'] = '2'"),
    ("def f():|  return 1", "f()", "f.__code__ = (lambda: 2).__code__"),
    ("def f(n=1):|  return n", "f()", "f.__defaults__ = (2,)"),
    ("N = None", "1 if N is None else 2", "N = 0"),
    ("N = [5]", "1 + (N is None)", "N = None"),
    ("import contextvars|N = contextvars.ContextVar('n', default=1)", "N.get()", "N.set(2)"),
    ("D = {'a': 1}|N = D.values()", "sum(N)", "D['a'] = 2"),
    ("", "globals().get('LATE', 1)", "LATE = 2"),
    (HOLDER, "getattr(c, 'm', 1)", "C.m = 2"),
    ("import enum|class E(enum.Enum):|  A = 1|  def get(self):|    return N|N, arg = 1, E.A", "given.get()", "N = 2"),
    ("class S(str): pass|arg = S()|arg.n = 1", "given.n", "arg.n = 2"),
    ("import threading|N = threading.local()|N.n = 1", "N.n", "N.n = 2"),
    ("import configparser|N = configparser.ConfigParser()|N['s'] = {'n': 1}", "N.getint('s', 'n')",
     "N['s']['n'] = '2'"),
    ("import os|os.environ['TEST_N'] = '1'|KEY = 'N'", "int(os.getenv('TEST_' + KEY))", "os.environ['TEST_N'] = '2'"),
    (MODULE_OBJECT + "|sys.modules['kit'] = sys.modules['kit.m'] = m|m.__path__, __package__ = [], 'kit'|"
     "def f():|  from .m import N|  return N", "f()", "m.N = 2"),
    ("N = 1", "globals()['N']", "N = 2"),
    ("import threading|arg = threading.local()|arg.n = 1", "getattr(given, 'n')", "arg.n = 2"),
    (HOLDER + "|arg = {c: 0}", "sum(each.n for each in given)", "c.n = 2"),
    (HOLDER + "|N = {c}", "sum(each.n for each in N)", "c.n = 2"),
    (HOLDER + "|arg = types.SimpleNamespace(a=np.array([c]))", "given.a[0].n", "c.n = 2"),
    ("arg = memoryview(bytearray([1]))", "given[0]", "arg[0] = 2"),
    ("N = 1|f = functools.singledispatch(lambda x: 0)|f.register(int, lambda x: N)", "f(0)", "N = 2"),
    ("def f():|  return 1|f.k = 1", "f.k", "f.k = 2"),
]  # fmt: skip


def stored(scope, style):
    x = np.zeros(1, np.float32)
    scope["eager"](x, scope.get("arg")) if style == "eager" else scope["factory"](scope.get("arg"))(x)
    return x[0]


@pytest.mark.parametrize("style", ["eager", "factory"])
@pytest.mark.parametrize(("start", "value", "change"), CHANGES)
def test_a_change_gives_a_new_kernel_and_only_then(tmp_path, style, start, value, change):
    scope = execute(tmp_path, MODULE.format(start=start.replace("|", "\n"), value=value))
    assert (stored(scope, style), stored(scope, style)) == (1, 1)
    exec(change, scope)
    assert (stored(scope, style), stored(scope, style), len(scope["TRACES"])) == (2, 2, 2)


@pytest.mark.parametrize("style", ["eager", "factory"])
@pytest.mark.parametrize(
    ("start", "value", "change"),
    [
        ("N = np.ones(1)", "1 if N is not None else 0", "N[0] = 5"),
        ("N = np.ones(1)", "int(N is not None)", "N[0] = 5"),
        ("N = 1.0", "N", "N = float('1')"),
        ("N = types.SimpleNamespace(n=1, step=0)", "N.n", "N.step += 1"),
        ("N = {'n': 1, 'step': 0}", "N['n']", "N['step'] += 1"),
        ("N = np.ones(1)", "N.shape[0]", "N = np.zeros(1)"),
        (HOLDER + "|arg = c", "given.get()", "c.step = 1"),
    ],
)
def test_a_change_that_the_kernel_cannot_see_compiles_nothing(tmp_path, style, start, value, change):
    scope = execute(tmp_path, MODULE.format(start=start.replace("|", "\n"), value=value))
    stored(scope, style)
    exec(change, scope)
    assert (stored(scope, style), len(scope["TRACES"])) == (1, 1)


def test_a_value_that_comes_back_finds_its_kernel(tmp_path):
    scope = execute(tmp_path, MODULE.format(start="def f():\n  return N\nN = 1", value="f()").replace("TRACES.", "[]."))
    kernels = [scope["factory"]() for scope["N"] in (1, 2, 1)]
    assert kernels[0] is kernels[2] is not kernels[1]


def test_a_global_in_an_annotation_of_the_body_counts(tmp_path):
    scope = execute(tmp_path, MODULE.format(start="N = 1", value="1").replace("X: T.Tensor(1,", "X: T.Tensor(N,"))
    for scope["N"] in (1, 2):
        scope["eager"](np.zeros(scope["N"], np.float32))


IN_A_LOOP = """
def make():
    made = []
    for n in (1, 2):
        @gt.jit(target="sim")
        def fill(X: {}):
            with T.Kernel(1):
                T.fill(X, X.shape[0])
        made.append(fill)
    return made
made = make()
for m in (1, 2):
    @gt.jit(target="sim")
    def fill(X: {}):
        with T.Kernel(1):
            T.fill(X, X.shape[0])
    made.append(fill)
"""


@pytest.mark.parametrize(("future", "quote"), [("", ""), ("", "'"), ("from __future__ import annotations", "")])
def test_functions_made_in_a_loop_keep_their_own_annotations(tmp_path, future, quote):
    text = future + IN_A_LOOP.format(*(f'{quote}T.Tensor(({name},), "int32"){quote}' for name in "nm"))
    for fill, size in zip(execute(tmp_path, text)["made"], (1, 2, 1, 2)):
        fill(x := np.zeros(size, np.int32))
        assert (x == size).all()


def test_a_lost_variable_of_an_annotation_is_not_replaced_by_a_global(tmp_path):
    text = """from __future__ import annotations
width = 8
def outer(width):
    def factory():
        @T.prim_func
        def main(B: T.Tensor((width,), "float32")):  # here
            with T.Kernel(1):
                T.clear(B)
    return factory
"""
    with refused("scope", "`width`"):
        execute(tmp_path, text)["outer"](20)()


def test_an_annotation_does_not_take_the_variable_of_another_call(tmp_path):
    text = """from __future__ import annotations
def outer(width, earlier=None):
    def main(B: T.Tensor((width,), "float32")):  # here
        with T.Kernel(1):
            T.clear(B)
    return T.prim_func(earlier) if earlier else main
"""
    outer = execute(tmp_path, text)["outer"]
    with refused("scope", "`width`"):
        outer(8, outer(3))


def test_only_the_parameters_of_a_method_see_the_variables_of_its_class(tmp_path):
    text = """from __future__ import annotations
n = 8
class Kernels:
    n = 3
    @T.prim_func
    def direct(B: T.Tensor((n,), "int32")):
        with T.Kernel(1):
            T.fill(B, n)
    @staticmethod
    @gt.jit(out_idx=0, target="sim")
    def factory():
        @T.prim_func
        def main(B: T.Tensor((n,), "int32")):
            with T.Kernel(1):
                T.fill(B, n)
        return main
"""
    kernels = execute(tmp_path, text)["Kernels"]
    assert gt.compile(kernels.direct, 0, "sim")().tolist() == [8] * 3 and kernels.factory()().tolist() == [8] * 8


EDITED = """
def make():
    @T.prim_func
    def main(A: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            A[0] = 1
    return main
"""
EDITS = [EDITED.replace("= 1\n", "= 2\n"), "\n" + EDITED, "def broken(", ""]


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_that_is_edited_after_a_trace_keeps_its_old_text(tmp_path, edit):
    make = execute(tmp_path, EDITED + EDITED.replace("make", "other") + "other()")["make"]
    (tmp_path / "kernels.py").write_text(edit)
    assert gt.compile(make(), 0, "sim")() == 1


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_that_is_edited_before_any_trace_is_refused(tmp_path, edit):
    make = execute(tmp_path, EDITED)["make"]
    (tmp_path / "kernels.py").write_text(edit)
    with pytest.raises(gt.CompileError) as caught:
        make()
    assert caught.value.kind == "no_source"


@pytest.mark.parametrize("style", ["eager", "factory"])
def test_an_edit_that_leaves_the_bytecode_as_it_was_is_not_traced(tmp_path, style):
    text = MODULE.format(start="", value="y").replace("TRACES.append(1)\n        X", "y: T.float32 = X[0] + 0.1; X")
    text = text.replace("    X[0] = y", "    y: T.float32 = X[0] + 0.1; X[0] = y")
    scope = execute(tmp_path, text)
    (tmp_path / "kernels.py").write_text(text.replace("y: T.float32", "y: T.float16") + "\n")
    assert stored(scope, style) == np.float32(0.1)


def test_a_change_by_the_trace_of_another_function_counts(tmp_path):
    start = "N = 1\n@gt.jit(target='sim')\ndef other():\n  global N\n  N = 2\n  return factory.func()"
    scope = execute(tmp_path, MODULE.format(start=start, value="N").replace("TRACES.", "[]."))
    assert stored(scope, "eager") == 1
    scope["other"]()
    assert stored(scope, "eager") == 2


def test_functions_that_share_a_counter_do_not_compile_in_turns(tmp_path):
    scope = execute(tmp_path, MODULE.format(start="", value="1"))
    assert [stored(scope, style) for style in ("eager", "factory") * 3] == [1] * 6
    assert len(scope["TRACES"]) == 2


def test_a_function_may_fill_its_cache_inside_a_run_time_loop(tmp_path):
    start = """
SIZES, TABLE = {}, None
def size(n):
    global TABLE
    if TABLE is None:
        TABLE = (3, 4)
    return SIZES.setdefault(n, TABLE[n])
"""
    loop = "0\n        for k in T.serial(2): X[0] += size(1) + size(1)"
    scope = execute(tmp_path, MODULE.partition('@gt.jit(target="sim")\ndef factory')[0].format(start=start, value=loop))
    assert stored(scope, "eager") == 16


def test_a_pytorch_module_is_followed_into_its_children_but_training_compiles_nothing():
    torch = pytest.importorskip("torch")
    traces = []

    def gain_of(layer):
        return layer.inner.in_features * float(layer.gain)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(2, 2)
            self.register_buffer("gain", torch.tensor(1.0))

        @gt.jit(target="sim")
        def fill(self, X):
            X: T.Tensor(1, "float32")
            with T.Kernel(1, threads=1):
                traces.append(1)
                X[0] = gain_of(self)

    layer, x, found = Layer(), torch.zeros(1), []
    changes = layer.inner.weight.detach().zero_, lambda: layer.gain.fill_(3), lambda: layer.add_module("inner", other)
    other = torch.nn.Linear(5, 2)
    for change in (tuple, *changes):
        change()
        layer.fill(x)
        found.append((x.item(), len(traces)))
    assert found == [(2, 1), (2, 1), (6, 2), (15, 3)]


def test_a_parameter_counts_once_a_trace_has_taken_numbers_from_it():
    torch = pytest.importorskip("torch")
    model, traces = torch.nn.Sequential(torch.nn.PReLU(init=1.0), torch.nn.Linear(2, 2)), []

    @gt.jit(target="sim")
    def fill(X, layers):
        X: T.Tensor(1, "float32")
        with T.Kernel(1, threads=1):
            traces.append(1)
            X[0] = (2 * layers[0].weight).item() + layers[1].weight.shape[0]

    x, found = torch.zeros(1), []
    for change in (tuple, model[1].weight.detach().zero_, lambda: model[0].weight.data.fill_(3), tuple):
        change()
        fill(x, model)
        found.append((x.item(), len(traces)))
    assert found == [(4, 1), (4, 1), (8, 2), (8, 2)]
