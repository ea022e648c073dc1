"""Export leaves alone a file that it did not generate, such as the user's `main.c` for a kernel called `main`."""

import contextlib
import tempfile
from pathlib import Path

import glasstile as gt
import glasstile.language as T


@T.prim_func
def main(X: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(128):
            X[i] *= 2


def check(target):
    mine = "int main(void) { return 0; }\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.c").write_text(mine)
        with contextlib.suppress(gt.Error, FileExistsError):
            gt.compile(main, target="cuda:sm_90a").export(folder, name="main")
        assert Path(folder, "main.c").read_text() == mine, "the user's main.c was overwritten"
