"""The `glasstile` command: what it prints, what it writes, and its exit codes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import glasstile as gt
from glasstile import cli

KERNELS = """
import tilelang
import tilelang.language as T

import glasstile as gt
from neighbour import THREADS

n = T.dynamic("n")


def scale(tile, dtype="float32", negate=False):
    @T.prim_func
    def double(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, tile), threads=THREADS) as block:
            for i in T.Parallel(tile):
                Y[block * tile + i] = X[block * tile + i] * (-2 if negate else 2)

    return double


@tilelang.jit
def eager(X, tile: int = 64):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    with T.Kernel(T.ceildiv(N, tile), threads=THREADS) as block:
        for i in T.Parallel(tile):
            X[block * tile + i] = 0


def sized(size):
    @T.prim_func
    def clear(X: T.Tensor((size,), "float32")):
        with T.Kernel(size):
            X[T.get_block_binding()] = 0

    return clear


def wrong():
    @T.prim_func
    def flat(X: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            X[0, 0] = 1

    return flat


def raises():
    return 1 / 0


def forgets():
    scale(64)


plain = scale(64)
decorated = tilelang.jit(out_idx=[-1], target="cuda:sm_80")(scale)
compiled = gt.compile(plain, target="sim")
family = gt.dispatch([({"n": 64}, plain), ({}, scale(256))])

if __name__ == "__main__":
    raise SystemExit("this is not for the command to run")
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs it in this process, and gives its exit code, stdout and stderr."""
    (tmp_path / "some_kernels.py").write_text(KERNELS)
    (tmp_path / "neighbour.py").write_text("THREADS = 64\n")
    (tmp_path / "unparsable.py").write_text("def f(:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(line):
        monkeypatch.setattr(sys, "argv", ["glasstile", *line.replace("K:", "some_kernels.py:").split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        for name in ("some_kernels", "neighbour", "unparsable"):
            sys.modules.pop(name, None)
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["dump", "report", "export", "run", "info"])
def test_each_command_is_listed_and_has_help(command, name):
    code, out, _ = command("--help")
    assert code == 0 and f"\n  {name} " in out
    code, out, _ = command(f"{name} -h")
    assert code == 0 and out.startswith(f"Usage: glasstile {name}")


def test_it_runs_as_a_module():
    environment = os.environ | {"PYTHONPATH": str(Path(gt.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-m", "glasstile", "--version"], env=environment, capture_output=True)
    assert (done.returncode, done.stdout.decode().split()) == (0, ["glasstile", gt.__version__])


def test_info(command):
    code, out, _ = command("info")
    assert code == 0 and all(word in out for word in ("NVRTC", "clang", "GPUs", os.environ["GLASSTILE_CACHE_DIR"]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("K:plain -w source", 'extern "C" __global__'),
        ("K:scale tile=256 dtype=int32 negate=true -w traced", "block * 256 + i] * -2"),
        ("K:scale tile=256 negate=false -w traced", "block * 256 + i] * 2"),
        ("K:decorated tile=64 -w ptx", ".target sm_80"),
        ("K:decorated --target cuda:sm_90a tile=64 -w ptx", ".target sm_90a"),
        ("K:eager N=640 -w traced", "float32[640]"),
        pytest.param("K:compiled -t hip:gfx942 -w amdgcn", "s_endpgm", marks=pytest.mark.clang),
        ("K:family -t sim -w resources,traced", "block * 256"),
    ],
)
def test_dump_takes_every_kind_of_kernel(command, line, expected):
    code, out, err = command(f"dump {line}")
    assert code == 0 and expected in out and "====" not in err


def test_dump_shows_all_unless_the_environment_chooses(command, monkeypatch):
    pytest.importorskip("torch")  # which makes a script's kernels run on "sim"
    out = command("dump K:plain")[1]
    assert all(f"==== {word}: double" in out for word in ("traced", "source", "sass", "sync_map", "host")), out
    monkeypatch.setenv("GLASSTILE_DUMP", "remarks")
    _, out, err = command("dump K:plain")
    assert (out.count("==== "), out.split(":")[0]) == (1, "==== remarks") and "====" not in err


def test_dump_to_a_folder(command):
    assert command("dump K:plain -w traced,source -o work")[:2] == (0, "work\n")
    assert [(path.name[:5], path.suffix) for path in sorted(Path("work").iterdir())] == [
        ("0000_", ".ir"),
        ("0001_", ".cu"),
    ]


def test_a_report_by_default_replaces_only_a_report(command):
    assert [command("report K:plain --no-traffic")[0] for _ in range(2)] == [0, 0]
    Path("plain.html").write_text(own := "<!doctype html><p>Mine")
    assert command("report K:plain --no-traffic")[0] == 1 and Path("plain.html").read_text() == own


def test_report(command):
    assert command("report K:scale tile=64 n=1000")[:2] == (0, "scale.html\n")
    assert "tensors of zeros, n=1000" in Path("scale.html").read_text("utf-8")
    assert command("report K:plain --no-traffic -o new/page.html")[0] == 0
    assert '"trafficBasis":null' in Path("new/page.html").read_text("utf-8")


def test_export(command):
    code, out, _ = command("export K:family -t cuda:sm_90a -o out --name twice")
    assert code == 0 and all(Path(each).is_file() for each in out.split())
    assert "int twice_call(" in Path("out/twice.h").read_text()


def test_a_factory_takes_a_run_time_size(command):
    assert command("export K:sized -t cuda:sm_80 size=T.dynamic(rows)")[0] == 0
    assert "int64_t rows" in Path("sized.h").read_text()


def test_run_passes_on_the_arguments_and_the_exit_code(command):
    Path("script.py").write_text(
        "import sys, numpy, tilelang, some_kernels\n"
        "kernel = tilelang.compile(some_kernels.plain, out_idx=1)\n"
        "print(kernel.target, kernel(numpy.ones(2, 'f')), __name__, sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    code, out, _ = command("run --target sim:sm_80 script.py --target mine -h")
    assert (code, out) == (7, "sim:sm_80 [2. 2.] __main__ ['--target', 'mine', '-h']\n")
    assert "tilelang" not in sys.modules


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("dunp", 2, "No such command"),
        ("dump", 2, "Missing argument"),
        ("dump some_kernels.py", 2, "write FILE.py:NAME"),
        ("dump absent.py:f", 2, "there is no file `absent.py`"),
        ("run absent.py", 2, "there is no file `absent.py`"),
        ("dump K:scael", 2, "did you mean `scale`"),
        ("dump K:scale", 2, "needs a value for tile"),
        ("dump K:scale tile", 2, "not of the form key=value"),
        ("dump K:scale tile=1 tile=2", 2, "given twice"),
        ("dump K:scale tile=(1,", 2, "not a Python literal"),
        ("dump K:scale tile=64 dtpye=int32", 2, "did you mean `dtype`"),
        ("dump K:THREADS", 2, "is 64, which is not a kernel"),
        ("dump K:forgets", 2, "gives None"),
        ("dump K:plain -w sas", 2, "known words: all, lower_verbose"),
        ("report K:plain -t sm_70", 2, "chips: sm_80"),
        ("report K:plain -o .", 1, "cannot be written"),
        ("export K:wrong", 1, "X[0, 0] = 1"),
        ("dump K:raises", 1, "return 1 / 0"),
        ("dump unparsable.py:f", 1, "SyntaxError"),
        ("run unparsable.py", 1, "SyntaxError"),
    ],
)
def test_a_mistake_gets_its_code_and_a_message_without_our_frames(command, line, code, words):
    got, out, err = command(line)
    assert (got, out) == (code, "") and words in err
    assert "commands.py" not in err and "loading.py" not in err
