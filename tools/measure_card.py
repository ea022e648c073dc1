"""Measure the constants of `glasstile.isa.cards` with microbenchmarks. It needs a Hopper GPU and PyTorch.

    python tools/measure_card.py [READINGS.json]

The kernels are CUDA C++, in measure_card.cu, so no constant owes anything to the compiler whose kernels it predicts.
Times are taken as `do_bench` takes them: by events, with L2 overwritten before each launch.
"""

import itertools
import json
import statistics
import sys
from ctypes import addressof, c_int, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from glasstile.profiler.timing import Effort, device_times
from glasstile.runtime import devices
from glasstile.runtime.toolchains.nvidia_libraries import run_nvrtc

KIB, MIB = 2**10, 2**20
MOST_SHARED = 226 * KIB
PRODUCTS = [(256, False), (128, False), (64, False), (16, False), (128, True), (64, True)]
CHAINS = ("shared", "shuffle", "barrier", "mbarrier", "fence", "atomic", "arithmetic")
BESIDE = {  # a step on one register
    "fma": "fmaf(x, y, z)",
    "add": "x + other",
    "max": "fmaxf(x, other)",
    "pack": "packed(x, other)",
    "exp2": "fast_exp2(x)",
    "mixed": "fast_exp2(fmaf(x, y, z)) + other",
}
FUNCTIONS = ("fma", "fast_exp2", "div", "sqrt", "exp", "exp2", "log", "tanh", "erf", "sin", "pow")


def product_source(n, in_registers):
    sums = ", ".join(f"%{j}" for j in range(n // 2))
    a, b, *words = (f"%{n // 2 + j}" for j in range(6))
    operands = f"{{{', '.join(words)}}}, {b}, 1, 1, 1, 0" if in_registers else f"{a}, {b}, 1, 1, 1, 0, 0"
    which = f"<{n}, {str(in_registers).lower()}>"
    return f"""
        template <> __device__ void wgmma{which}(float (&d)[{n // 2}], uint4 a, u64 a_tile, u64 b_tile) {{
            asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {{{sums}}}, {operands};"
                : {", ".join(f'"+f"(d[{j}])' for j in range(n // 2))}
                : "l"(a_tile), "l"(b_tile), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
        }}
        KERNEL __launch_bounds__(256) products_{n}_{int(in_registers)}(
            const uint4 *random, int trips, int drains, int pause, int size, float *sink, u64 *cycles
        ) {{ products{which}(random, trips, drains, pause, size, sink, cycles); }}
        KERNEL __launch_bounds__(128) issue_{n}_{int(in_registers)}(
            const uint4 *random, int trips, float *sink, u64 *cycles
        ) {{ issue{which}(random, trips, sink, cycles); }}"""


def assemble():
    source = Path(__file__).with_suffix(".cu").read_text("utf-8") + "".join(product_source(*each) for each in PRODUCTS)
    source += "".join(f"\nBESIDE({name}, {step})" for name, step in BESIDE.items())
    output = run_nvrtc(source, ["-arch=sm_90a", "--ptxas-options=-v", "--diag-suppress=177"])
    assert output.cubin and "C75" not in output.log, output.log
    return output.cubin


def on_gpu(array):
    return torch.from_numpy(array).to("cuda")


def argument(value):
    if isinstance(value, torch.Tensor):
        return c_void_p(value.data_ptr())
    return c_int(value) if isinstance(value, int) else c_uint64(int(value))


class Bench:
    """`readings` maps the name of each run to its microseconds, and to the cycles that it counted."""

    def __init__(self, image):
        self.image, self.readings = image, {}
        self.cycles, self.sink = on_gpu(np.zeros(3, np.int64)), on_gpu(np.zeros(MIB, np.int32))
        self.random = torch.randn(512 * MIB, dtype=torch.bfloat16, device="cuda")
        self.spare, self.device = torch.zeros_like(self.random), devices.current()

    def run(self, name, kernel, blocks, threads, *args, shared=0, runs=7, launches=1, dependent=False):
        driver, plan = (
            self.device.driver,
            SimpleNamespace(threads=threads, shared_bytes=shared, cooperative=False, dependent=dependent),
        )
        entry = self.device.entry(self.image, kernel, shared)
        values = [argument(each) for each in args]
        parameters = (c_void_p * len(values))(*map(addressof, values))
        self.cycles.zero_()
        effort = Effort(warmup_runs=max(runs // 4, 1), measure_runs=runs)

        function, operands = driver.invocation(entry, plan, (blocks, 1, 1), 0, parameters)

        def launch():
            for _ in range(launches):
                driver.check(function(*operands), name)

        times = device_times(launch, self.device, 0, effort)
        self.readings[name] = (round(1e3 * statistics.median(times), 3), int(self.cycles[0]))
        print(f"{name:44} {self.readings[name][0]:10.2f} us {self.readings[name][1]:10} cycles", flush=True)


def launches(bench, sms):
    bench.run("launch", "nothing", sms, 128, runs=50)
    bench.run("three launches", "nothing", sms, 128, runs=50, launches=3)
    bench.run("three dependent launches", "dependent", sms, 128, runs=50, launches=3, dependent=True)
    bench.run("launch with shared memory", "nothing", sms, 384, shared=MOST_SHARED, runs=50)
    for threads in (32, 128, 1024):
        bench.run(f"1000 empty blocks of {threads}", "nothing", 1000 * sms, threads)
    for threads in (128, 384):
        bench.run(f"100 blocks of {threads} in turn", "linger", 100 * sms, threads, 2000, shared=MOST_SHARED)
    for size in (2, 4, 8):
        for per_sm in (1, 2):
            name = f"resident in clusters of {size}, {per_sm} to a multiprocessor"
            bench.run(name, f"resident_{size}", 320, 1, bench.cycles, shared=220 * KIB // per_sm, runs=1)


def latencies(bench, sms):
    for loads in (0, 1, 32):
        bench.run(
            f"neighbour {loads}", "neighbour", sms, 256, loads, bench.sink, bench.cycles, shared=128 * KIB, runs=3
        )
    order = np.concatenate([[0], 1 + np.random.default_rng(0).permutation(511)]) * 1056
    following = np.zeros(512 * 1056, np.int32)
    following[order] = np.roll(order, -1)
    for name, rounds in (("memory", 1), ("L2", 2)):
        bench.run(f"chase {name}", "chase", 1, 1, on_gpu(following), 512, rounds, bench.sink, bench.cycles)
    for name in CHAINS:
        sink = on_gpu(np.zeros(64, np.int32))
        bench.run(f"chain {name}", f"chain_{name}", 1, 256 if name == "barrier" else 32, sink, bench.cycles, shared=KIB)


def arithmetic(bench, sms):
    for name, dtype in (
        *((each, np.float32) for each in FUNCTIONS),
        ("float64", float),
        ("integer_division", np.int32),
    ):
        data = on_gpu(np.full(16 * KIB, 7 if dtype is np.int32 else 0.75, dtype))
        bench.run(f"rate {name}", f"rate_{name}", sms, 1024, data, bench.cycles, runs=3)
    bench.run("rate fma alone", "rate_fma", sms, 128, on_gpu(np.ones(16 * KIB, np.float32)), bench.cycles, runs=3)


def memory(bench, sms):
    everything, cached = np.uint64(2**40 - 1), np.uint64(8 * MIB // 16 - 1)
    for name, modes in (("read", (1, 0)), ("write", (0, 1)), ("copy", (1, 1))):
        for mib in (1, 4, 16, 32, 64, 128, 256, 1024):
            bench.run(f"{name} {mib} MiB", "stream", mib * 64, 256, bench.random, bench.spare, everything, *modes)
            if name == "read":
                bench.run(f"evict-first {mib} MiB", "evict_first", mib * 64, 256, bench.random, bench.spare, everything)
        bench.run(f"{name} 1024 MiB in L2", "stream", 1024 * 64, 256, bench.random, bench.spare, cached, *modes)
    for mib in (64, 512):
        bench.run(f"copy {mib} MiB twice", "stream", mib * 64, 256, bench.random, bench.spare, everything, 1, 2)
    for mode, name in enumerate(("load", "store", "atomic")):
        for stride in (1, 8, 32):
            for where, words in (("L2", 2 * MIB), ("memory", 256 * MIB)):
                label = f"{name} 8 Mi words {stride} apart in {where}"
                bench.run(label, "scatter", 4096, 256, bench.spare, np.uint64(words - 1), stride, mode, runs=3)
    for stride, together in ((1, 32), (2, 32), (4, 32), (8, 32), (32, 32), (33, 32), (4, 8), (1, 4), (1, 1)):
        args = (bench.random, stride, together, 0, bench.sink, bench.cycles)
        bench.run(f"hits {stride} apart in groups of {together}", "hits", sms, 512, *args, runs=3)
    bench.run("atomic 128 Ki times on one word", "scatter", 64, 256, bench.spare, np.uint64(0), 1, 2, runs=3)
    for where, span in (("L2", 16 * MIB), ("memory", 1024 * MIB)):
        for blocks in (sms // 4, sms // 2, sms):
            for size, slots in ((1, 1), (8, 1), (16, 1), (32, 1), (16, 2), (16, 3), (16, 4), (16, 8)):
                trips = 4096 if size == 1 and where == "L2" else 1024 if where == "L2" else 192
                args = (bench.random, np.uint64(span - 1), size * KIB, slots, trips, 1, bench.cycles)
                name = f"ring {slots} x {size} KiB from {where} on {blocks}"
                bench.run(name, "ring", blocks, 1, *args, shared=128 * KIB, runs=3)
    for blocks, sharing in ((sms // 4, 1), (sms, 1), (sms, 2), (sms, 4), (sms, 12), (sms, 33), (sms, sms)):
        args = (bench.random, np.uint64(16 * MIB - 1), 64 * KIB, 3, 256, sharing, bench.cycles)
        bench.run(f"shared by {sharing} of {blocks}", "ring", blocks, 1, *args, shared=192 * KIB, runs=3)
    shapes = [(16, 8, 16, 128), (8, 16, 8, 128), (16, 32, 4, 128), (16, 16, 12, 132), (16, 16, 8, 64), (16, 16, 8, 32)]
    for row, column, wide, blocks in (*shapes, *((16, 16, wide, 128) for wide in (2, 4, 8, 16, 32, 64))):
        for (where, span), cluster in itertools.product((("L2", 4 * MIB), ("memory", 512 * MIB)), (1, 2)):
            args = (bench.random, np.uint64(span - 1), row * KIB, column * KIB, wide, bench.cycles)
            name = f"crossed {row} + {column} KiB, {wide} wide, from {where} on {blocks} by {cluster}"
            bench.run(name, f"crossed_{cluster}", blocks, 64, *args, shared=192 * KIB, runs=3)


def products(bench, sms):
    def run(n, in_registers, groups, trips, drains=0, pause=0, size=0, blocks=sms, runs=5):
        name = f"wgmma n={n} registers={in_registers:d} groups={groups} {trips=} {drains=} {pause=} {size=} {blocks=}"
        args = (bench.random, trips, drains, pause, size * KIB, bench.sink, bench.cycles)
        bench.run(name, f"products_{n}_{in_registers:d}", blocks, 128 * groups, *args, shared=MOST_SHARED, runs=runs)

    for n, in_registers in PRODUCTS:
        for groups, drains in ((1, 0), (2, 0), (1, 1)):
            run(n, in_registers, groups, 512, drains)
        for trips in (0, 4):
            name, args = f"issue_{n}_{in_registers:d}", (bench.random, trips, bench.sink, bench.cycles)
            bench.run(f"{name} {trips=}", name, 1, 128, *args, shared=MOST_SHARED, runs=3)
    for trips in (4, 64, 256, 1024):  # each for a quarter of a second, in which the power settles
        run(256, False, 2, trips, size=32, runs=min(250_000 // (trips * 2 // 3 + 100), 1000))
    for pause in (700, 1500, 3500, 15000):
        run(256, False, 2, 256, 1, pause, 32, runs=150_000 // (pause // 6 + 150))
    for name in BESIDE:
        for trips in (0, 300):
            args = (bench.random, trips, on_gpu(np.ones(512, np.float32)), bench.cycles)
            bench.run(f"{name} beside {trips} trips", f"beside_{name}", 1, 384, *args, shared=MOST_SHARED, runs=3)
    for threads in (128, 512):
        bench.run(f"mma {threads}", "warp_products", sms, threads, bench.random, 2048, bench.sink, bench.cycles)


def main():
    bench = Bench(assemble())
    print(bench.device.driver.device_name(bench.device.ordinal))
    for group in (launches, latencies, arithmetic, memory, products):
        group(bench, bench.device.sm_count)
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text(json.dumps(bench.readings, indent=0), "utf-8")


if __name__ == "__main__":
    main()
