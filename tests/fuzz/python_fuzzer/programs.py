"""Programs that keep state in names, variables, containers, attributes and closures, under every kind of control flow.

Most use only what the manual allows, and must compile. The others have a statement from `_doubtful`.
"""

from contextlib import contextmanager

from python_fuzzer.writer import COLUMNS, IMPORT, LENGTH, MODULUS, THREADS, Writer

_START = f"""import collections
import copy
import dataclasses
import itertools
import types

{IMPORT}
Pair = collections.namedtuple("Pair", "first second")
LOG, CALLS = [], 0


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first, second):
        self.first, self.second = first, second


@dataclasses.dataclass
class Record:
    first: object
    second: object

    @property
    def spread(self):
        return self.first - self.second

    def plain_add(self, term):
        self.first = (self.first + term) % {MODULUS}
        return self.first


class Running:
    def __init__(self, start):
        self.total = T.alloc_var("int32", start)

    @T.macro
    def add(self, term):
        before = self.total
        self.total = (self.total + term) % {MODULUS}
        return before

    def plain_add(self, term):
        before = self.total
        self.add(term)
        self.total += 1
        return before


def blend(a, b):
    return 2 * a - b


def exchange(array, value):
    old = array[0]
    array[0], array[1] = array[1], value % {MODULUS}
    return old


def count():
    global CALLS
    CALLS += 1
    return CALLS


def note(value):
    LOG.append(value)
    return len(LOG)


@T.prim_func
def main(A: T.Tensor(({THREADS}, {COLUMNS}), "int32"), Out: T.Tensor(({THREADS}, {COLUMNS}), "int32")):
    with T.Kernel(1, threads={THREADS}):
        t = T.get_thread_binding()
"""
# How to make a container of two, and how to name its parts.
_CONTAINERS = [
    ("[{}, {}]", "{}[0]", "{}[-1]"),
    ("[[{}], [{}]]", "{}[0][0]", "{}[1][0]"),
    ("{{'x': {}, 'y': {}}}", "{}['x']", "{}['y']"),
    ("dict(x=[{}], y={})", "{}['x'][0]", "{}['y']"),
    ("collections.deque([{}, {}])", "{}[0]", "{}[1]"),
    *[(f"{kind}({{}}, {{}})", "{}.first", "{}.second") for kind in ("Slotted", "Record")],
    ("types.SimpleNamespace(x={}, inner=Record({}, 0))", "{}.x", "{}.inner.first"),
]


def _variable(w):
    w.line(f'{(name := w.name("v"))} = T.alloc_var("int32", {w.value()})')
    w.add(name, is_variable=True)


def _name(w):
    name, value = w.name("x"), w.value()
    w.line(w.one_of(f"{name} = {value}", f"{name}: int = {value}", f"Out[t, 0] = ({name} := {value}) + 1"))
    w.add(name)


def _array(w):
    name = w.name("array")
    w.line(f'{name} = T.alloc_local({LENGTH}, "int32")', f"T.fill({name}, {w.value()})", f"{name}[1] = {w.value()}")
    w.arrays.append(name)


def _container(w):
    name, has_variables = w.name("box"), w.chance(0.5)
    form, *parts = w.random.choice(_CONTAINERS)
    values = [f'T.alloc_var("int32", {w.value(1)})' if has_variables else w.value(1) for _ in parts]
    w.line(f"{name} = {form.format(*values)}")
    w.add(*(part.format(name) for part in parts), is_variable=has_variables)
    w.objects.append((name, form, parts, None if has_variables else w.level))
    if form.startswith("Record"):
        w.add(f"{name}.spread", is_fixed=True)


def _frozen(w):
    name = w.name("pair")
    form, *parts = w.one_of(("Pair({}, {})", "{}.first", "{}.second"), ("({}, ({},))", "{}[0]", "{}[1][0]"))
    w.line(f"{name} = {form.format(w.value(1), w.value(1))}")
    w.add(*(part.format(name) for part in parts), is_fixed=True)


def _copy_or_alias(w):
    if not w.objects:
        return _container(w)
    name, (source, form, parts, level) = w.name("box"), w.random.choice(w.objects)
    if w.chance(0.5):
        w.line(f"{name} = {source}")
        return w.add(*(part.format(name) for part in parts), is_variable=level is None, is_fixed=level is not None)
    if any(part.count("[") + part.count(".") > 1 for part in parts):
        return _name(w)
    ways = ["copy.copy({})", *["list({})", "{}[:]", "[*{}]", "{} + []", "[p for p in {}]"] * form.startswith("[")]
    ways += ["dict({})", "{{**{}}}", "{}.copy()"] * form.startswith("{")
    ways += ["dataclasses.replace({})"] * form.startswith("Record")
    w.line(f"{name} = {w.one_of(*ways).format(source)}")
    return w.add(*(part.format(name) for part in parts))


def _running(w):
    w.line(f"{(name := w.name('running'))} = Running({w.value(1)})")
    w.add(f"{name}.total", is_variable=True)
    w.calls += [(f"{name}.add", 1), (f"{name}.plain_add", 1)]


def _assignment(w):
    a, b = w.target(), w.target()
    w.one_of(
        lambda: w.line(f"{a} = {w.value()}"),
        lambda: w.line(f"{a} {w.one_of('+', '-', '^')}= {w.expression()} % 7"),
        lambda: w.line(f"{a}, {b} = {b}, {a}"),
        lambda: w.line(f"{a}, {b} = {w.value(1)}, {w.value(1)}"),
        lambda: w.line(f"{a} = {b} = {w.value()}"),
        lambda: w.line(f"({a}, {w.name('_')}), *{w.name('_')} = ({w.value(1)}, 0), 1, 2"),
        lambda: w.line(f"{a}, {b} = (p % {MODULUS} for p in [{w.operand()}, {w.operand()}])"),
    )


def _overwrite(w):
    w.line(f"T.fill({w.random.choice(w.arrays)}, {w.value(1)})" if w.arrays else f"Out[t, 1] = {w.value()}")


def _call(w):
    w.line(w.call(1)) if w.calls else _assignment(w)


def _observe(w):
    column = w.random.randrange(6, 12)
    w.line(f"Out[t, {column}] = (3 * Out[t, {column}] + {w.expression()}) % 1009")


def _branch(w):
    headers = [f"if {w.condition()}:", *["elif"] * w.chance(0.25), *["else:"] * w.chance(0.5)]
    for header in headers:
        with w.block(f"elif {w.condition()}:" if header == "elif" else header):
            _body(w)
            if w.in_loop and w.chance(0.3):
                w.line(w.one_of("break", "continue"))
            elif w.may_return and w.chance(0.4):
                w.line(f"return {w.value(1)}")


def _match(w):
    with w.block(f"match {w.expression(1)} % 4:", levels=0):
        for case in ("0", "1 | 2" if w.chance(0.5) else f"1 if {w.condition(0)}", "_"):
            with w.block(f"case {case}:"):
                _body(w, 1)


def _loop(w):
    name = w.name("i")
    trips = w.one_of("3", "1, 6, 2", lambda: f"t % 2 + {w.expression(1)} % 3")
    kind = w.one_of("T.serial", "T.unroll", "T.serial" if w.function else "range")
    with w.block(f"for {name} in {kind}({trips}):", in_loop=True):
        w.add(name, is_fixed=True)
        _body(w)
    _else(w)


def _else(w):
    if w.chance(0.25):
        with w.block("else:"):
            _body(w, 2)


def _while(w):
    left = w.name("left")
    w.line(f'{left} = T.alloc_var("int32", {w.expression(1)} % 4)')
    is_endless = not w.function and w.chance(0.3)
    test = "True" if is_endless else f"{left} > 0{f' and {w.condition()}' * w.chance(0.4)}"
    with w.block(f"while {test}:", in_loop=True):
        w.line(f"{left} -= 1", *[f"if {left} < 0:", "    break"] * is_endless)
        _body(w)
    _else(w)


def _expanded_loop(w):
    a, b, names = w.value(1), w.value(1), (w.name("e"), w.name("e"))
    items = w.one_of(f"enumerate([{a}, {b}])", f"zip(({a}, 2), [3, {b}])", f"{{1: {a}, 2: {b}}}.items()")
    with w.block(f"for {', '.join(names)} in {items}:", levels=0, in_loop=False, may_return=False):
        w.add(*names, is_fixed=True)
        _body(w, 2)


def _guarded(w):
    with w.block("try:", levels=0, in_loop=False, may_return=False):
        _body(w, 1)
        w.line("{}['missing']" if w.chance(0.5) else "pass")
    with w.block("except KeyError:", levels=0, in_loop=False, may_return=False):
        _body(w, 1)
    with w.block("finally:", levels=0, in_loop=False):
        _observe(w)


@contextmanager
def _function(w, header, may_return):
    """The body of a nested function. It declares `nonlocal` whatever outer names it assigns."""
    outer, w.nonlocals, w.function = w.nonlocals, set(), w.function + 1
    with w.block(header, in_loop=False, may_return=may_return):
        start = len(w.lines)
        yield
        w.lines[start:start] = ["    " * w.indent + f"nonlocal {name}" for name in sorted(w.nonlocals)]
    w.nonlocals, w.function = outer, w.function - 1


def _helper(w):
    name, parameters = w.name("helper"), [w.name("p") for _ in range(w.random.randrange(3))]
    if w.chance(0.4):
        w.line("@T.macro")
    with _function(w, f"def {name}({', '.join(parameters)}):", may_return=True):
        w.add(*parameters)
        _body(w)
        w.line(f"return {w.value()}")
    w.calls.append((name, len(parameters)))


def _lambda(w):
    name, early = w.name("later"), w.operand()
    w.line(f"{name} = lambda early={early}: (early + {w.expression(1)}) % {MODULUS}")
    w.calls.append((name, 0))


def _generator(w):
    name, item = w.name("steps"), w.name("e")
    with _function(w, f"def {name}():", may_return=False):
        for _ in range(2):
            _assignment(w)
            w.line(f"yield {w.value(1)}")
    with w.block(
        f"for {item} in {w.one_of('{}()', 'list({}())').format(name)}:", levels=0, in_loop=False, may_return=False
    ):
        w.add(item, is_fixed=True)
        _body(w, 2)


def _doubtful(w):
    """Change Python's own state under run-time control flow, and then depend on it."""
    name, step = w.name("state"), w.one_of("1", lambda: w.value(1))
    start, change, reading = w.one_of(
        ("{0} = 0", "{0} += {1}", "{0}"),
        ("{0} = A[t, 1]", "{0} = {1}", "{0}"),
        *((f"{{0}} = {form.format(1, 2).replace('{', '{{').replace('}', '}}')}", f"{part} {how} {{1}}", part)
          for form, first, _ in _CONTAINERS for how in ("=", "+=") for part in [first.replace("{}", "{0}")]),
        *(("{0} = [1, 2, 3]", change, reading) for reading in ("len({0})", "sum({0})", "{0}[-1]", "{0}[0]")
          for change in ("{0}.append({1})", "{0}.reverse()", "{0} += [5]", "{0}.insert(0, 7)", "{0}[1:2] = [4, 4]")),
        *(("{0} = {{}}", change, reading) for reading in ("len({0})", "{0}.get(1, 9)", "(1 in {0})")
          for change in ("{0}[1] = {0}.get(1, 0) + 1", "{0}[1] = {1}", "{0}.setdefault(1, 4)", "{0}.update({{1: 2}})")),
        ("{0} = set()", "{0}.add(3)", "len({0})"),
        ("{0} = collections.Counter()", "{0}['n'] += 1", "{0}['n']"),
        ("{0} = collections.defaultdict(int)", "{0}['n'] += 2", "{0}['n']"),
        ("{0} = collections.deque([1, 2, 3])", "{0}.rotate()", "{0}[0]"),
        ("{0} = Record(1, 2)", "{0}.plain_add({1})", "{0}.spread"),
        ("{0} = Record(1, 2)", "setattr({0}, 'first', {1})", "{0}.spread"),
        ("{0} = Record(1, 2)", "{0}.extra = getattr({0}, 'extra', 0) + 1", "getattr({0}, 'extra', 7)"),
        ("{0} = Record(1, 2)", "{0}.extra = 1", "hasattr({0}, 'extra')"),
        ("{0} = Record(T.alloc_var('int32', 1), 2)", "{0}.plain_add({1})", "{0}.first"),
        ("{0}_v = T.alloc_var('int32', 1); {0} = Record({0}_v, 2)", "{0}.first += {1}", "{0}.first"),
        ("{0}_v = T.alloc_var('int32', 1); {0} = [{0}_v]", "{0}[0] += {1}", "({0}_v + {0}[0])"),
        ("{0}_v = T.alloc_var('int32', 1); {0} = [{0}_v]", "{0}_v += {0}[0]", "({0}_v + {0}[0])"),
        ("class {0}: n = 0", "{0}.n += 1", "{0}().n"),
        ("{0} = lambda: 1", "{0} = lambda: 2", "{0}()"),
        *((f"{{0}} = {source}", "next({0})", "next({0})") for source in (
            "itertools.count()", "iter(range(10**6))", "(p for p in range(10**6))", "map(abs, range(10**6))",
            "itertools.cycle([1, 2, 3])", "itertools.islice(itertools.count(), 10**6)")),
        ("pass", "count()", "count()"),
        ("pass", "note({1})", "len(LOG)"),
    )  # fmt: skip
    w.line(start.format(name))
    observe = f"Out[t, 11] = (3 * Out[t, 11] + {reading.format(name)}) % 1009"
    where = w.random.randrange(4)
    loop, branch = f"for {w.name('i')} in T.serial(t % 4):", "if A[t, 0] > 0:"
    lines = [change.format(name, step)]
    if w.chance(0.2) and not lines[0].startswith((f"{name} ", f"{name}_v ")):
        helper = w.name("helper")
        w.line(*["@T.macro"] * w.chance(0.5), f"def {helper}():", f"    {lines[0]}")
        lines = [f"{helper}()"]
    for header in w.one_of([loop], [branch], [loop, branch], [branch, loop]):
        lines = [header, *(f"    {each}" for each in [observe] * (where == 0) + lines + [observe] * (where == 1))]
    w.line(*lines, *["else:", f"    {observe}"] * (where == 2 and lines[0] == branch), *[observe] * (where > 1))


_SIMPLE = {_variable: 3, _name: 3, _array: 1, _container: 4, _frozen: 1, _copy_or_alias: 2, _running: 1, _lambda: 1}
_SIMPLE |= {_assignment: 12, _overwrite: 2, _call: 3, _observe: 5}
_NESTED = {_branch: 5, _match: 1, _loop: 4, _while: 1, _expanded_loop: 2, _guarded: 1, _helper: 4, _generator: 1}


def _body(w, most=3):
    for _ in range(w.random.randint(1, most)):
        weights = _SIMPLE | (_NESTED if w.indent < 5 and len(w.lines) < 60 else {})
        w.random.choices(list(weights), list(weights.values()))[0](w)


def module(lines, may_be_refused):
    """Return the source of a module whose kernel has these lines, which are indented already."""
    return _START + "\n".join(lines) + f"\n\n\nMAY_BE_REFUSED = {may_be_refused}\n"


def generate(seed):
    """Return the source of a module whose `main` takes `A` and `Out`."""
    w = Writer(seed)
    is_doubtful = w.chance(0.3)
    for start in (_variable, _array, _container):
        start(w)
    for _ in range(1 if is_doubtful else 4):
        _body(w)
    if is_doubtful:
        _doubtful(w)
    for at, place in enumerate([*(each.text for each in w.places), *(f"{each}[0]" for each in w.arrays)]):
        w.line(f"Out[t, {12 + at % (COLUMNS - 12)}] += {place}")
    return module(w.lines, is_doubtful)
