"""Hand-built per-thread programs, and a way to run the printed HIP on the host."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from glasstile import codegen, ir, pipeline
from glasstile.codegen.library import TYPES
from glasstile.diagnostics import Location
from glasstile.isa.chips import CHIPS
from glasstile.runtime import toolchains
from glasstile.runtime.toolchains.amd import find_clang

HERE = Location(__file__, 1)


def tensor(name, dtype, size):
    return ir.Buffer(name, dtype, (size,), ir.Scope.GLOBAL)


def local(name, dtype, *shape):
    return ir.Buffer(name, dtype, shape, ir.Scope.LOCAL)


def view(root, dtype):
    return ir.Buffer(root.name, dtype, (root.size_bytes // dtype.bytes,), root.scope, base=root, physical=True)


def unrolled(extent, body):
    index = ir.Var("i")
    return ir.For(index, ir.Const(extent), (body(index),), ir.LoopKind.INDEPENDENT)


def program(params, body, threads=128, blocks=1, name="main", **options):
    options = {"shared_bytes": 0, "loc": HERE, **options}
    kernel = ir.Kernel(name, (ir.Const(blocks), ir.ONE, ir.ONE), threads, tuple(body), per_thread=True, **options)
    return ir.Program(name, tuple(params), (kernel,))


def legalized(program, chip):
    """A hand-built program as the printer takes it."""
    return pipeline.legalize(program, CHIPS[chip])


def build(program, chip, **options):
    source = codegen.device_source(legalized(program, chip), CHIPS[chip])
    return toolchains.build(source.text, CHIPS[chip], source.entries, **options)


def run_on_host(program, values, folder, shim="host_shim.h", runs=1):
    """`values` has an array for each tensor, then each scalar. Undefined behaviour in the HIP aborts."""
    source, given = (
        codegen.device_source(program, CHIPS["gfx942"]),
        dict(zip((*program.tensors, *program.scalars), values)),
    )
    launches = []
    for kernel, entry in zip(program.kernels, source.entries):
        arguments = (
            f"({TYPES[each.dtype]} *){given[each].ctypes.data}" if isinstance(each, ir.Buffer) else str(given[each])
            for each in program.arguments(kernel)
        )
        shape = ", ".join(str(ir.evaluate(each, given)) for each in (*kernel.grid, kernel.threads))
        launches.append(f"host::launch([] {{ {entry}({', '.join(arguments)}); }}, {shape});")
    library = Path(tempfile.mkdtemp(dir=folder), "kernel.so")  # a path is loaded only once
    text = f'{source.text}extern "C" void run() {{ {" ".join(launches * runs)} }}'
    flags = ["-shared", "-fPIC", "-O1", "-w", "-ffp-contract=off", "-fsanitize=undefined", "-fsanitize-trap=all"]
    if shim == "threads_shim.h":
        text = re.sub(r"extern __shared__ .*", "unsigned char *gt_shared = host::own().shared;", text)
    shim = ["-include", Path(__file__).with_name(shim), "-Wl,-Bsymbolic"]
    subprocess.run([find_clang(), *flags, *shim, "-xc++", "-", "-o", library], input=text.encode(), check=True)
    ctypes.CDLL(str(library)).run()
