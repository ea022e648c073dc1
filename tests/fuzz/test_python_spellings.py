"""Ordinary Python in a kernel gives what plain Python gives for each thread, or an error at its line."""

import pytest
from fuzzer.comparing import load
from python_fuzzer import check
from python_fuzzer.programs import module

import glasstile as gt

START = 'a, b = A[t, 0], A[t, 1]|v = T.alloc_var("int32", a)|r = T.alloc_local(4, "int32")|T.fill(r, b)|'
LOOP = "for k in T.serial(t % 4):|  "

# The kernel's lines, with "|" between them. `x` is the result.
AGREE = [
    "x = r[0] + exchange(r, a) + r[0]",
    "def bump():|  nonlocal v|  v += 1|  return v|x = v * 100 + bump() * 10 + v",
    "def bump():|  r[0] += 5|  return 1|r[0] += bump()|x = r[0]",
    "def bump():|  nonlocal v|  v += 1|  return 7|r[v % 4] += bump()|x = r[a % 4]",
    "old = {'r': [r[0]], 'v': Pair(v, 0)}|r[0] = v = 0|x = old['r'][0] + old['v'].first",
    "old = [[r[0]]]|x = T.alloc_var('int32')|" + LOOP + "r[0] += old[0][0]|x = r[0]",
    "lazy = (r[i] for i in [0, 1])|r[0] = 50|x = sum(lazy)",
    "steps = [range(v % 3)]|v += 1|x = T.alloc_var('int32')|for i in steps[0]:|  x += 1",
    "old = [v]|" + LOOP + "v += old[0]|x = v",
    "s = Record(v, 0)|" + LOOP + "s.first = s.first + b|x = s.first",
    "accs = [T.alloc_var('int32', i) for i in range(2)]|old = accs[:]|" + LOOP + "accs[1] += a|x = old[1] + accs[1]",
    "accs = []|accs.append(T.alloc_var('int32', 1))|old = list(accs)|accs[0] += a|x = old[0] + accs[0]",
    "accs = [T.alloc_var('int32', 1), T.alloc_var('int32', 2)]|old = Pair(*accs)|accs[0] = a|x = old.first",
    "accs = [T.alloc_var('int32', 1), T.alloc_var('int32', 2)]|old = Pair._make(accs)|accs[0] = a|x = old.first",
    "accs = [T.alloc_var('int32', 1)]|old = list(zip(accs, [2]))|accs[0] = a|x = old[0][0]",
    "accs = [T.alloc_var('int32', 1)]|for i, old in enumerate(accs):|  accs[i] = a|  x = old",
    "accs = {'n': T.alloc_var('int32', 1)}|old, = accs.values()|old += 5|x = accs['n']",
    "accs = [T.alloc_var('int32', 1)]|same = accs|" + LOOP + "same[0] += a|x = accs[0]",
    "accs = [T.alloc_var('int32', 1)]|old = copy.deepcopy([1]) + accs|accs[0] = 9|x = old[1]",
    "def new():|  made = T.alloc_var('int32', 2)|  return made|w = new()|" + LOOP + "w += a|x = w",
    "def new():|  made = [T.alloc_var('int32') for _ in 'pq']|  return made|p, q = new()|" + LOOP + "q += a|x = q",
    "def change(p):|  p += 1|  return p|x = change(v) + v",
    "w = v|w += 1|x = v",
    "s = Record(0, 0)|x = T.alloc_var('int32')|" + LOOP + "s.first = A[t, k]|  x += s.first",
    "s = {}|x = T.alloc_var('int32')|" + LOOP + "s['now'] = A[t, k]|  x += s['now']",
    "log = []|" + LOOP + "log.append('traced')|  log.append('again')|x = a",
    "x = T.alloc_var('int32')|" + LOOP + "own = [a]|  own.append(k)|  own[0] += 1|  x += sum(own)",
    "x = T.alloc_var('int32')|if a > 0:|  own = Record(1, 2)|  own.plain_add(b)|  x = own.first",
    "import functools|@functools.cache|def size(n):|  return n * 2|" + LOOP + "v += size(3)|x = v",
    "import functools|class C:|  @functools.cached_property|  def n(self):|    return 3|c = C()|"
    "" + LOOP + "v += c.n|x = v + c.n",
    "class Mean:|  def __init__(self):|    self.__n = T.alloc_var('int32')|  def add(self, p):|"
    "    if p > 0:|      self.__n += p|"
    "  @property|  def n(self):|    return self.__n|m = Mean()|" + LOOP + "m.add(A[t, k])|x = m.n",
    "class V:|  def __init__(self, p):|    self.p = p|  def __add__(self, o):|"
    "    return V(self.p + o.p)|x = (V(a) + V(v)).p",
    "class B:|  def f(self):|    return a|class D(B):|  def f(self):|    return super().f() + 1|x = D().f()",
    "@dataclasses.dataclass(frozen=True)|class P:|  p: int|  q: int = 3|held = P(v)|v = 0|x = held.p + held.q",
    "import enum|class E(enum.IntEnum):|  ONE = 1|x = a + E.ONE if b > E.ONE else E(1).value",
    "def sign(p):|  return 1 if p > 0 else -1 if p < 0 else 0|x = sign(a)",
    "def each():|  for i in range(3):|    yield r[i] + i|    r[i + 1] = i|x = sum(each())",
    "def power(p, n):|  return 1 if n == 0 else p * power(p, n - 1)|x = power(a, 3)",
    "def f(p, /, q=v, *rest, z=2, **more):|  return p + q + sum(rest) + z + more['m']|v = 0|"
    "x = f(a, m=b) + f(1, 2, 3, m=4)",
    "fs = [lambda p, i=i: p + i for i in range(3)]|x = fs[1](a) + sum(f(b) for f in fs)",
    "n = 1|f = lambda: n|n = 2|x = f()",
    "n = 1|def f():|  return n|x = T.alloc_var('int32')|if a > 0:|  n = 2|  x = f()|else:|  x = f()",
    "n = 1|@T.macro|def f():|  return n|x = T.alloc_var('int32')|if a > 0:|  n = 2|  x = f()|else:|  x = f()",
    "import contextlib|@contextlib.contextmanager|def twice():|  nonlocal v|  v *= 2|  yield v|  v += 1|"
    "with twice() as p:|  v += p|x = v",
    "x = [y := a + 1, y * 2][1] + sum([(z := i) for i in range(3)]) + z",
    "x = T.alloc_var('int32')|while (v := v - 3) > 0:|  x += v",
    "queue, x = [1, 2, 3], 0|while queue.pop() > 1:|  x += a",
    "n, x = 0, 0|while (n := n + 1) < 4:|  x += a * n",
    "x = T.alloc_var('int32')|match a:|  case 0:|    x = 5|  case -1 if b > 0:|    x = 6|"
    "  case other:|    x = other * 2",
    "x = T.alloc_var('int32')|match a > 0:|  case True:|    x = 5|  case False:|    x = 6",
    "match ['add', a, Pair(b, 1)]:|  case ['add', p, Pair(q, 1)]:|    x = p + q",
    "x = 0|for i in [1, 2]:|  x += i|else:|  x += a",
    "try:|  x = [1][3]|except IndexError as problem:|  x = a + len(str(problem))|finally:|  v += 1",
    "x = a|del x|x = b",
    "x = {i: a * i for i in range(3)}[2] + len({1, 2}) + sum([p for p in (a, b) for _ in range(2)])",
    "x = {1: b, 'name': 0, 2.0: 5}.get(a, -1) + (a in {1: 0}.keys()) + (a not in {3, 4})",
    "x = T.alloc_var('int32')|"
    "for i, (p, q) in enumerate(zip(reversed([a, b]), map(abs, (v, r[0]))), 1):|  x += i * p * q",
    "import functools, operator|x = functools.reduce(operator.add, itertools.accumulate([a, b, v]))",
    "import math|x = math.prod([a, b]) + divmod(a, 4)[0] + pow(b, 2) + int(a > b) + bool(a) + (a > 0) + (b > 0)",
    "x = max(a, b, key=abs) + min([a, b], default=0) + max(a, -a, key=lambda p: -p)",
    "first, *rest = a, b, v|v = 0|x = first + rest[1]",
    "x = (a and b) + (a or b) + (not a) + (a < b < 5) + (a == b != 3) + ((a > 0) is not False) + (a is None)",
    "x = any(p > 5 for p in (a, b)) + all([a, b])",
    "def hit():|  nonlocal v|  v += 1|  return v > 2|x = any(hit() for _ in range(3)) + 10 * v",
    "x = T.alloc_var('int32')|for i in T.serial(3):|  i = i * 2|  x += i",
    "x = sum(i for i in range(4) if i % 2) + len(f'{3}')",
    "x = locals()['b'] + eval('1')",
    "x = ((a > 0) and b) + (b or a > 0) * 3 + (a > 0 or 5) * 7 + (b > 0 and (v := 3)) + v",
    "import numpy|x = (a in numpy.array([[1, 2]])) + 2 * (a in collections.deque([3]))",
    "class C:|  m = v|  n = m + 1|v = 0|C.m += 1|x = C.m + C.n + v",
    "class S:|  def __init__(self):|    self._p = T.alloc_var('int32')|  @property|  def p(self):|    return self._p|"
    "  @p.setter|  def p(self, q):|    self._p = q|s = S()|if a > 0:|  s.p = 2|x = s.p",
    "def steps():|  got = yield 1|  yield got + v|g = steps()|next(g)|x = g.send(a)",
    "v, r[v % 4] = 1, 22|x = r[1] + v + (v := 5)",
    "x = any(p > 3 for p in [a, 7, b]) + 2 * all(p > 3 for p in [a, 1, b])",
    "s = [a, b]|" + LOOP + "own = s[:]|  own[1] += k|  v += own[1]|x = v",
    "x = -(b > 0) + (3 in (a, b))",
    "def size(p):|  if p < 0:|    return -p|  if p == 0:|    return 100|  q = p * 2|  return q|x = size(a)",
    "@T.macro|def clip(p):|  if p > 0:|    if b > 0:|      return Pair(p, 1)|  r[0] += 1|  return Pair(0, p)|"
    "x = clip(a).second + r[0]",
    "def note():|  if a > 0:|    return|  r[0] = 77|note()|x = r[0]",
    "def find():|  for i in T.serial(3):|    for j in T.serial(2):|      r[0] += 1|      if A[t, i * 2 + j] > 4:|"
    "        return i * 2 + j|    r[0] += 10|  return -1|x = find() * 1000 + r[0]",
    "def find():|  for i in range(4):|    if A[t, i] > 2:|      return i|    r[0] += 1|  return 9|x = find() + r[0]",
    "def f(p):|  try:|    if p > 0:|      return v|  finally:|    r[0] += 1|  return 3|x = f(a) + r[0]",
    "def f(p):|  match p % 3:|    case 0:|      return 5|    case _:|      return p|" + LOOP + "v += f(A[t, k])|x = v",
    "def f(n):|  if n == 0:|    return r|  return None|x = f(0)[0]",
    "x = T.alloc_var('int32')|" + LOOP + "if A[t, k] > 3:|    break|else:|  x = 5",
    "x = T.alloc_var('int32')|" + LOOP + "break|else:|  x = 5",
    "x = T.alloc_var('int32')|while v > 0:|  v -= 2|  if v == 3:|    break|else:|  x = v + 50",
    "x = 0|for i in [1, 2]:|  break|else:|  x = a",
    "while True:|  v += 3|  if v > 7:|    break|x = v",
    "accs = [T.alloc_var('int32', 1)] * 2|" + LOOP + "accs[1] += a|x = accs[0] * 100 + accs[1]",
    "accs = [T.alloc_var('int32', 1)]|accs.extend(accs)|accs[1] += a|x = accs[0] * 100 + accs[1]",
    "s = Running(a)|x = T.alloc_var('int32')|" + LOOP + "x += s.plain_add(b)|x += s.total",
    "s = Record(T.alloc_var('int32', a), v)|" + LOOP + "s.plain_add(b)|x = s.spread",
    "s = Record(T.alloc_var('int32', a), [v])|old = copy.deepcopy(s), dataclasses.astuple(s)|s.first = v = 0|"
    "x = old[0].first + old[1][0] + old[0].second[0]",
    "s = Record(T.alloc_var('int32', a), 0)|match s:|  case Record(p, _):|    s.first = 0|    x = p",
    "def more(p):|  p += 1|  return p|accs = [T.alloc_var('int32', a)]|x = sum(map(more, accs)) + accs[0]",
    "import numbers|x = isinstance(t, int) + 2 * isinstance(a, numbers.Integral) + 4 * isinstance(t > 1, bool)|"
    "x += 8 * isinstance(t * 0.5, int) + 16 * (type(t * 0.5) is float) + 32 * isinstance(a, str)",
    "label = 'value ' + str(a) + f'{b}'|x = a if label else b",
    "s = [v]|x = T.alloc_var('int32')|" + LOOP + "own = copy.copy(s)|  own[0] += 1|  x += own[0]|x += v",
    "s = [v]|x = T.alloc_var('int32')|" + LOOP + "own = s[:]|  for j in T.serial(2):|    own[0] += 1|  x += own[0]",
    "x = (Pair(a, 1) if b > 0 else Pair(2, a)).second",
]  # fmt: skip

# These change Python's own state under run-time control flow, or ask Python for a run-time value.
REFUSED = [
    "s = Record(0, 0)|" + LOOP + "s.first += a # here|x = s.first",
    "s = Record(0, 0)|if a > 0:|  s.first = 1|x = s.first # here",
    "s = Record(0, 0)|if a > 0:|  s.first = 1|x = s.spread # here",
    "import types|pair = [T.alloc_var('int32')]|s = types.SimpleNamespace(n=pair[0])|" + LOOP + "s.n += 2|"
    "x = pair[0] # here",
    "s = [v]|" + LOOP + "r[0] += sum(s)|  s[0] += 1 # here|x = r[0]",
    *(f"x = {each} # here" for each in (
        "len(str(a))", "int(str(t))", "len(f'{a}')", "len('%s' % a)", "len('{}'.format(a))", "len(str([a, b]))",
        "{'k0': 5}.get(f'k{t}', 1)", "'3' == str(t)", "str(t) in '0123'", "len(','.join(map(str, (a, b))))",
        "(repr(a) + 'p').startswith('-')", "ord(str(t))", "~(t > 3)",
    )),
    "import functools|@functools.cache|def first():|  return r[0] + 0|" + LOOP + "v += first() # here|x = v",
    "import functools|class C:|  @functools.cached_property|  def p(self):|    return r[0] + 0|c = C()|"
    "" + LOOP + "v += c.p # here|  r[0] += 1|x = v",
    "import io|s = io.StringIO()|" + LOOP + "s.write('p')|x = len(s.getvalue()) # here",
    "import io|s = io.StringIO('1234')|" + LOOP + "v += int(s.read(1)) # here|x = v",
    "s = type('S', (), {'n': 0})()|" + LOOP + "s.n += 1 # here|x = s.n",
    "import queue|s = queue.Queue()|" + LOOP + "s.put(1) # here|x = s.qsize()",
    "import threading|s = threading.local()|s.n = 0|" + LOOP + "s.n += 1 # here|x = s.n",
    "import contextvars|s = contextvars.ContextVar('s', default=0)|if a > 0:|  s.set(1) # here|x = s.get()",
    "s = {'p': 1}|values = s.values()|if a > 0:|  s['p'] = 2|x = sum(values) # here",
    "s = [[0]]|row = s[0]|" + LOOP + "row[0] = k|x = s[0][0] # here",
    "s = [1]|if a > 0:|  s.append(2)|x = len(s) # here",
    "s = [1]|" + LOOP + "s.append(2)|  v += len(s) # here|x = v",
    "s = [1, 2]|if a > 0:|  del s[0] # here|x = s[0]",
    "s = [1]|" + LOOP + "s += [2] # here|x = len(s)",
    "s = [v]|" + LOOP + "s[0] += 1|x = v # here",
    "import numpy|s = numpy.zeros(1, int)|if a > 0:|  s[0] = 1 # here|x = s[0]",
    "import random|" + LOOP + "v += random.randrange(9) # here|x = v",
    "it = iter([1, 2, 3, 4])|" + LOOP + "v += next(it) # here|x = v",
    "it = itertools.cycle([1, 2])|def take():|  return next(it) # here|" + LOOP + "v += take()|x = v",
    LOOP + "v += count() # here|x = v",
    "global CALLS|if a > 0:|  CALLS = 5 # here|x = CALLS",
    "n = 0|def more():|  nonlocal n|  n += 1 # here|" + LOOP + "more()|x = n",
    "n = 0|def f():|  return n # here|if a > 0:|  n = 1|x = f()",
    "if a > 0:|  def f():|    return 1|else:|  def f():|    return 2|x = f() # here",
    "n = 0|a > 0 and (n := 1)|x = n # here",
    "n = a|for i in T.Parallel(4):|  n = n + i # here|x = 0",
    "if a > -20:|  n = 1|" + LOOP + "v += n|  n = 2 # here|x = v",
    "i = 5|" + LOOP + "v += i|  for i in T.serial(2): # here|    v += 1|x = v",
    "x = {1: 2}[a] # here",
    "def f(seen=[]):|  seen.append(1)|  return len(seen) # here|" + LOOP + "v += f()|x = v",
    "@T.macro|def f(seen=[0]):|  seen[0] += 1 # here|" + LOOP + "f()|x = v",
    "def f():|  f.calls += 1 # here|f.calls = 0|" + LOOP + "f()|x = f.calls",
    "rows = [[]]|[a > 0 and row.append(1) for row in rows]|x = len(rows[0]) # here",
    "def f():|  for i in T.Parallel(4):|    if i > a:|      return # here|x = f()",
    "def f():|  if a > 0: # here|    return 1|x = f()",
    "x = r == 0 # here",
    "s = collections.defaultdict(int)|if a > 0:|  s['p'] += 1|x = s['p'] # here",
    "s = Record(0, 0)|d = vars(s)|if a > 0:|  d['first'] = 4|x = s.first # here",
    "import numpy|x = a == numpy.ones(1) # here",
    "s = collections.Counter()|if a > 0:|  s['p'] = 1|x = s['p'] # here",
    "s = collections.OrderedDict(p=1, q=2)|if a > 0:|  s.move_to_end('p') # here|x = list(s.values())[0]",
    "s = [0]|put = s.__setitem__|if a > 0:|  put(0, 3) # here|x = s[0]",
    "s = {}|if a > 0:|  s['p'] = 1|try:|  x = s['p'] # here|except KeyError:|  x = 2",
    "if a > 0:|  n = 1|try:|  x = n # here|except NameError:|  x = 2",
    "if a > 0:|  globals()['CALLS'] = 4 # here|x = CALLS",
    "n = 0|if a > 0:|  n = 1|class C:|  m = n # here|x = C.m",
    "x = copy.deepcopy([r]) # here",
    "x = len({a, b}) # here",
    "x = len([p for p in (a, b) if p > 0]) # here",
    "try:|  x = {1: 2}[a] # here|except Exception:|  x = 0",
    "import contextlib|x = 0|with contextlib.suppress(Exception):|  x = {1: 2}[a] # here",
    "try:|  x = 5 // a # here|except ZeroDivisionError:|  x = 0",
    "def quotient():|  try:|    return 5 // a # here|  except ZeroDivisionError:|    return 0|x = quotient()",
    "try:|  if a > 0: # here|    raise ValueError|except ValueError:|  v = 0|x = v",
    LOOP + "try:|    if a > 0:|      continue # here|  finally:|    v += 1|x = v",
    "def each():|  for i in T.serial(3):|    yield 1 # here|x = sum(each())",
    "match a: # here|  case int():|    x = 1|  case _:|    x = 2",
    "try:|  x = r[a] # here|except IndexError:|  x = 0",
]  # fmt: skip


COUNTER = "class C:|  def __init__(self):|    self.n = T.alloc_var('int32', 1)|"
TAKE = "    old = self.n|    self.n = old * 2 + 1|    return old|"
SIZE = "D = {}|def size(n):|  if n not in D:|    D[n] = n * 2|  return D[n]|"
PUT = "D = {}|def put():|  D['p'] = 5|def get():|  return D.get('p', 1)|"
LAZY = "F = None|def init():|  global F|  F = (1,)|def ask():|  return 1 if F is None else 2|"

# What stands before "||" is defined outside the kernel.
AGREE += [
    "def kind(p):|  return 1 if isinstance(p, int) else 2||x = kind(t) + kind(0.5)",
    "kind = lambda p: 1 if isinstance(p, int) else 2||import functools|x = sum(map(functools.partial(kind), [t, t]))",
    "class C:|  __n = 3|  f = lambda self, p: max(p, self.__n)||x = C().f(a)",
    "def clip(p):|  if p > 3:|    return 3|  return max(p, 0)||x = clip(a)",
    "def f(p, n):|  try:|    assert n > 0, f'{p}'|    return p|  except AssertionError:|    return 3||x = f(a, 0)",
    "class C:|  def at(self, p):|    self.p = p|  def get(self):|    return self.p * 2||c = C()|"
    "" + LOOP + "c.at(k)|  v += c.get()|x = v",
    COUNTER + "  @property|  def take(self):|" + TAKE + "|c = C()|" + LOOP + "v += c.take|x = v",
    COUNTER + "  def __getitem__(self, key):|" + TAKE + "|c = C()|" + LOOP + "v += c[k]|x = v",
    COUNTER + "  def __next__(self):|" + TAKE + "|c = C()|" + LOOP + "v += next(c)|x = v",
    COUNTER + "  def __radd__(self, p):|" + TAKE + "  def __neg__(self):|" + TAKE + "|c = C()|x = (a + c) * 9 + -c",
    COUNTER + "  def __iadd__(self, p):|    self.n += p|    return self||c = C()|" + LOOP + "c += a|x = c.n",
    COUNTER + "  def __setitem__(self, key, p):|    self.n += p||c = C()|" + LOOP + "c[0] = a|x = c.n",
    COUNTER + "  def __iter__(self):|    old = self.n|    yield old|    yield old||c, x = C(), 0|"
    "for p in c:|  c.n += 5|  x += p",
    COUNTER + "  def __enter__(self):|    self.old, self.n = self.n, 7|  def __exit__(self, *_):|"
    "    self.n = self.old||c = C()|with c:|  v += c.n|x = v + 100 * c.n",
    COUNTER + "import contextlib|@contextlib.contextmanager|def saved(c):|  old = c.n|  yield|  c.n = old||"
    "c = C()|with saved(c):|  c.n = 5|x = c.n",
    COUNTER + "class Old:|  def __init__(self, c):|    old = c.n|    c.n = 0|    self.p = old||x = Old(C()).p",
    SIZE + "|" + LOOP + "v += size(1) + size(2) + size(1)|if a > 0:|  v += size(3)|x = v + size(1) + size(4)",
    SIZE + "def put(r, p):|  r[0] = p * size(2)|  return r[1] + D.setdefault(9, 4)||" + LOOP + "v += put(r, k)|"
    "x = v + put(r, 3) + r[0]",
    "class C:|  _n = None|  def times(self, p):|    if self._n is None:|      self._n = 3|    return p * self._n|"
    "c = C()||" + LOOP + "v += c.times(k)|x = v + c.times(a)",
    "S, W = set(), False|def once(p):|  global W|  if 'p' not in S or not W:|    S.add('p')|    W = True|  return p||"
    "" + LOOP + "v += once(k) + once(1)|x = v + once(a)",
    "class C:|  n = None|  def at(self, n, p):|    self.n = n|    return p * self.n||c = C()|"
    "" + LOOP + "v += c.at(1, k) + c.at(2, k)|x = v",
    "F = None|def times(p):|  global F|  if F is None:|    F = 3|  return p * F||" + LOOP + "v += times(k)|"
    "x = v + times(a)",
    # Python fills a cache in the class, whose dictionary its annotations hold from 3.14 on.
    "class C:|  n: int = 2||c = C()|" + LOOP + "v += copy.copy(c).n|x = v + c.n",
    "class C:|  n: int = 2||c = C()|if a > 0:|  v += copy.deepcopy(c).n|x = v + copy.copy(c).n",
    "class C:|  n: int = 2||c = C()|" + LOOP + "v += copy.copy(c).n + len(C.__annotations__)|x = v",
]  # fmt: skip
REFUSED += [
    "class C:|  n: int = 2||c = C()|" + LOOP + "v += copy.copy(c).n|  C.n += 1 # here|x = v",
    "def add(s, p):|  s.first += p # here||s = Record(0, 0)|" + LOOP + "add(s, a)|x = s.first",
    "def digits(p):|  return len(f'n{p}') # here||x = digits(a)",
    "def sign(p):|  s = 1|  with T.If(p < 0), T.Then():|    s = -1|  return s # here||x = sign(a)",
    COUNTER + "  @T.macro|  def bump(self):|    self.n += 1|  def __len__(self):|    self.old = self.n|"
    "    self.bump() # here|    return 1||c = C()|x = len(c) + c.old",
    "D = {}|def first(key):|  return key not in D and D.setdefault(key, 1)||" + LOOP + "v += first('p') # here|x = v",
    "D = {}|def number(key):|  return D.setdefault(key, len(D))||if a > 0:|  number('p')|x = number('q') # here",
    "D = {}|def keep(p):|  return D.setdefault('p', p) # here||" + LOOP + "v += keep(k)|x = v",
    PUT + "|if a > 0:|  put()|x = len(D) # here",
    PUT + "|if a > 0:|  put()|x = get() # here",
    PUT + "def run(f):|  return f()||if a > 0:|  put()|x = run(lambda: len(D)) # here",
    PUT + "def each():|  yield len(D)||steps = each()|if a > 0:|  put()|x = next(steps) # here",
    PUT + "def both(p):|  if p > 0:|    put()|  return len(D) # here||s = [1]|" + LOOP + "v += s[0] + both(a)|x = v",
    "D = {}|def late():|  D['n'] = D.get('n', 0) + 1|  return D['n'] > 2||" + LOOP + "v += late() # here|x = v",
    PUT + "|" + LOOP + "v += get()|  put() # here|x = v",
    PUT + "|" + LOOP + "v += 'p' in D|  put() # here|x = v",
    LAZY + "|if a > 0:|  init()|x = 1 if F is None else 2 # here",
    LAZY + "|if a > 0:|  init()|x = ask() # here",
    LAZY + "|" + LOOP + "v += 1 if F is None else 2|  init() # here|x = v",
]  # fmt: skip


def source(lines):
    outside, _, inside = lines.rpartition("||")
    text = module([" " * 8 + line for line in f"{START}{inside}|Out[t, 0] = x".split("|")], may_be_refused=False)
    return text.replace("@T.prim_func", outside.replace("|", "\n") + "\n@T.prim_func")


@pytest.mark.parametrize("lines", AGREE)
def test_it_agrees_with_python(lines):
    failure = check(source(lines), "sim").failure
    assert failure is None, failure.detail


@pytest.mark.parametrize("lines", REFUSED)
def test_it_is_refused_at_its_line(lines):
    with pytest.raises(gt.CompileError) as caught:
        load(source(lines))
    assert caught.value.kind in ("scope", "run_time_value", "control_flow", "type"), str(caught.value)
    assert caught.value.locations[0].text.endswith("# here"), str(caught.value)
