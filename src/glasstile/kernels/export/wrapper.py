"""The C interface of one compiled kernel, generated from its signature and its launch plans.

Each variant is built twice: for aligned tensors that are apart, and for any others. A call chooses between the two as
`Signature.unaligned` would, except that one unaligned tensor makes it take all for unaligned.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations

from glasstile import ir
from glasstile.codegen.names import Names
from glasstile.codegen.operators import COMPARISON, PREFIX, Code, bits_of
from glasstile.diagnostics import CompileError
from glasstile.diagnostics.line_directives import c_string
from glasstile.diagnostics.notices import notice
from glasstile.isa.records import failure_text
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.variant import Variant
from glasstile.kernels.export import c_text
from glasstile.kernels.export.arithmetic import divisors, host_code, wide
from glasstile.kernels.export.c_text import braced, function
from glasstile.kernels.export.drivers import PLATFORMS
from glasstile.kernels.export.tensors import is_regular, span_bytes
from glasstile.kernels.kernel import CompiledKernel
from glasstile.passes.context import VECTOR_BYTES
from glasstile.runtime.driver import Cuda
from glasstile.runtime.plan import MapPlan
from glasstile.runtime.signature import largest_size

_STATUSES = {"OK": 0, "BAD_ARGUMENT": 1, "NOT_INITIALIZED": 2, "DRIVER_ERROR": 3}


def _c_type(dtype: ir.DType) -> str:
    """Return a scalar parameter's C type. C has no narrow floats, so those are passed as `float` and rounded."""
    return (
        "bool" if dtype == ir.BOOL else "double" if dtype == ir.FLOAT64 else "float" if dtype.is_float else f"{dtype}_t"
    )


def _narrowed(value: str, dtype: ir.DType) -> str:
    if dtype in (ir.FLOAT8_E4M3_FNUZ, ir.FLOAT8_E5M2_FNUZ, ir.FLOAT8_E8M0):
        raise CompileError("export", f"a scalar parameter of {dtype} cannot be exported", fix="make it a float32")
    limits = ir.float_limits(dtype.numpy)
    top = bits_of(float(limits.max) if dtype.bits == 8 else math.inf, dtype)
    return f"(uint{dtype.bits}_t)gt_narrow({value}, {dtype.bits}, {limits.nmant}, {1 - limits.minexp}, {top:#x})"


def _builds(variant: Variant) -> list[Build]:
    """The aligned build, then the general one unless the program cannot do without alignment."""
    signature = variant.signature
    aligned = variant.build()
    aligned.lowered  # noqa: B018  # its errors are the program's own
    general = variant.build(signature.used, overlapping=bool(signature.written))
    try:
        general.lowered  # noqa: B018
    except CompileError as error:
        notice(f"the export of `{variant.program.name}` refuses unaligned or overlapping tensors: {error.message}")
        return [aligned]
    return [aligned, general]


class Wrapper:
    def __init__(self, kernel: CompiledKernel, name: str) -> None:
        self.name, self.chip, self.program = name, kernel.chip, kernel.program
        self.platform = PLATFORMS[self.chip.vendor]
        self.variants = kernel.variants
        choices = [_builds(variant) for _, variant in kernel.variants]
        self.builds = [build for each in choices for build in each]
        self.choices = [[self.builds.index(build) for build in each] for each in choices]
        self.first_kernels = [0, *accumulate(len(build.lowered.entries) for build in self.builds)]
        self.written = frozenset().union(*(variant.signature.written for _, variant in kernel.variants))

        macros = (f"{name.upper()}_{word}" for word in (*_STATUSES, "H", "EXPORT_FORMAT"))
        names = Names({"stream", "GT_TRY", *macros})
        self.arguments = {each: names.claim(each.name) for each in (*self.program.params, *self.program.sizes)}
        self.tensors = [each for each in self.program.params if isinstance(each, ir.Buffer)]
        # The variants are different programs, so their variables are matched with the first one's by position.
        self.variables = {ir.SM_COUNT: Code("(int64_t)gt_here->sm_count", PREFIX)}
        for variables in (
            *(v.program.scalars for _, v in self.variants),
            *(b.lowered.plan.variables for b in self.builds),
        ):
            for var, ours in zip(variables, self.program.scalars):
                is_wide = ours in self.program.sizes or ours.dtype == ir.INT64
                text = self.arguments[ours]
                self.variables[var] = Code(text) if is_wide else Code(f"(int64_t){text}", PREFIX)

    def _number(self, expr: ir.Expr | int) -> str:
        return host_code(ir.as_expr(expr), self.variables).text

    @property
    def _parameters(self) -> str:
        def declaration(each: ir.Buffer | ir.Var) -> str:
            if isinstance(each, ir.Buffer):
                return "void *" if self.tensors.index(each) in self.written else "const void *"
            return "int64_t " if each in self.program.sizes else f"{_c_type(each.dtype)} "

        return ", ".join((*(declaration(each) + name for each, name in self.arguments.items()), "void *stream"))

    def _forward(self, callee: str, device: str = "gt_here") -> str:
        return f"{callee}({', '.join((device, *self.arguments.values(), 'stream'))})"

    def _static(self, callee: str, body: Sequence[str]) -> str:
        mentioned = set(re.findall(r"\w+", re.sub(r'"(?:\\.|[^"\\])*"|/\*.*?\*/', "", "\n".join(body))))
        unused = [f"(void){name};" for name in ("gt_here", *self.arguments.values(), "stream") if name not in mentioned]
        return function(f"static int {callee}(const gt_device *gt_here, {self._parameters})", (*unused, *body))

    def header(self) -> str:
        name, upper = self.name, self.name.upper()
        described = "".join(f" *   {text}: {self._describe(each)}\n" for each, text in self.arguments.items())
        statuses = ", ".join(f"{upper}_{word} = {code}" for word, code in _STATUSES.items())
        return f"""\
/* {c_text.BANNER} The code is for {self.chip}. */
#ifndef {upper}_H
#define {upper}_H

#include <stdbool.h>
#include <stdint.h>

#define {upper}_EXPORT_FORMAT {c_text.FORMAT}

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {statuses} }};

/* Loads the code on the current device. Call it before {name}_call; calling it again does no harm. */
int {name}_init(void);

/* Launches on `stream`, a {self.platform.stream_type} of the current device, and does not wait.
 * Tensors are device pointers, aligned to their elements. After a bad argument nothing was launched.
{described} */
int {name}_call({self._parameters});

/* Why this thread's last call or init failed, or "" if it did not. */
const char *{name}_last_error(void);

#ifdef __cplusplus
}}
#endif

#endif
"""

    def _describe(self, argument: ir.Buffer | ir.Var) -> str:
        if isinstance(argument, ir.Var):
            return "a dynamic size" if argument in self.program.sizes else argument.dtype

        def listed(extents: Sequence[object]) -> str:
            return re.sub(r"[^ -~]|\*/|/\*", "_", ", ".join(map(str, extents)))

        strides = f" with strides ({listed(argument.strides)})" if argument.strides else ""
        written = ", written" * (self.tensors.index(argument) in self.written)
        return f"{argument.dtype}[{listed(argument.shape)}]{strides}{written}"

    def host_code(self) -> str:
        name = self.name
        entered = ("gt_device gt_here;", "gt_message[0] = 0;")
        generated = "\n".join(
            (
                *map(self._launches, range(len(self.builds))),
                self._static("gt_choose", [*self._checks(), *self._choice()]),
                function(f"int {name}_init(void)", (*entered, "return gt_leave(&gt_here, gt_enter(&gt_here, 1));")),
                function(
                    f"int {name}_call({self._parameters})",
                    (
                        *entered,
                        "int gt_status = gt_enter(&gt_here, 0);",
                        f"return gt_leave(&gt_here, gt_status ? gt_status : {self._forward('gt_choose', '&gt_here')});",
                    ),
                ),
                f"const char *{name}_last_error(void) {{ return gt_message; }}\n",
            )
        )
        helpers = "".join(f"{text}\n\n" for helper, text in c_text.HELPERS.items() if f"{helper}(" in generated)
        fixed = f"{c_text.COMMON}{self.platform.driver}\n{c_text.RUNNER}{helpers}"
        opening = f'/* {c_text.BANNER} */\n#include "{name}.h"\n\n'
        return opening + c_text.fill(fixed, self._features, self._words()) + generated

    @property
    def _features(self) -> set[str]:
        plans = [build.lowered.plan for build in self.builds]
        launches = [(plan, launch) for plan in plans for launch in plan.launches]
        used = {plan.variables[at] for plan, launch in launches for at in (*launch.scalars, *plan.host_variables)}
        features = {
            "maps": any(launch.maps for _, launch in launches),
            "im2col": any(each.pixels for _, launch in launches for each in launch.maps),
            "small_maps": any(launch.maps for _, launch in launches)
            and self.chip.capability >= Cuda.SMALL_MAP_CAPABILITY,
            "cooperative": any(launch.cooperative for _, launch in launches),
            "dependent": any(launch.dependent for _, launch in launches),
            "carveout": any(launch.carveout for _, launch in launches),
            "scratch": any(plan.scratch_bytes for plan in plans),
            "sm_count": ir.SM_COUNT in used,
        }
        return {feature for feature, is_used in features.items() if is_used}

    def _words(self) -> dict[str, object]:
        kernels = [
            f"  {braced((image, c_string(entry), launch.shared_bytes, launch.carveout or 0))},"
            for image, build in enumerate(self.builds)
            for entry, launch in zip(build.lowered.entries, build.lowered.plan.launches)
        ]
        limits = list(map(str, self.chip.grid_limits(1)))
        if self.chip.vendor == "amd":
            limits[0] = f"INT64_C({limits[0]}) / launch->threads"
        return {
            **{"name": self.name, "NAME": self.name.upper(), "CHIP": self.chip, "GRID_LIMITS": ", ".join(limits)},
            **{"KERNELS": "\n".join(kernels), "KERNEL_COUNT": len(kernels), "IMAGE_COUNT": len(self.builds)},
        }

    def _refuse(self, message: str) -> str:
        return f'return gt_fail({self.name.upper()}_BAD_ARGUMENT, "%s", {c_string(message)});'

    def _divisor_checks(self, exprs: Iterable[ir.Expr]) -> list[str]:
        return [
            f"if ({self._number(ir.eq(each, 0))}) {self._refuse(f'the sizes make `{each!r}`, a divisor, zero')}"
            for each in divisors(exprs)
        ]

    def _checks(self) -> list[str]:
        lines = []
        shape_vars = self.variants[0][1].signature.shape_vars
        on_host = {at for build in self.builds for at in build.lowered.plan.host_variables}
        for position, var in enumerate(self.program.scalars):
            is_size = var in self.program.sizes or var in shape_vars
            if is_size or (position in on_host and var.dtype.bits == 64):
                high = min(largest_size(var.dtype), c_text.LARGEST_SIZE)
                low = 0 if is_size or var.dtype.kind == "uint" else -high
                lines.append(f"GT_TRY(gt_check_range({c_string(var.name)}, {self._number(var)}, {low}, {high}));")
        extents = [wide(each) for tensor in self.tensors for each in (*tensor.shape, *(tensor.strides or ()))]
        lines += self._divisor_checks(extents)
        for tensor in self.tensors:
            for each in dict.fromkeys((*tensor.shape, *(tensor.strides or ()))):
                if isinstance(each, ir.Op):
                    bounds = f"0, {c_text.LARGEST_SIZE}"
                    lines.append(f"GT_TRY(gt_check_range({c_string(repr(each))}, {self._number(each)}, {bounds}));")
        for tensor in self.tensors:
            name = self.arguments[tensor]
            lines.append(f"const int64_t gt_bytes_{name} = {self._number(span_bytes(tensor))};")
            lines.append(
                f"GT_TRY(gt_check_tensor({c_string(tensor.name)}, {name}, gt_bytes_{name}, {tensor.dtype.bytes}));"
            )
        return lines

    def _choice(self) -> list[str]:
        lines = []
        scalars = {var.name: var for var in self.program.scalars}
        for index, (limits, variant) in enumerate(self.variants):
            aligned, *general = (f"return {self._forward(f'gt_build_{each}')};" for each in self.choices[index])
            shapes = (wide(extent) for buffer in variant.program.scratch for extent in buffer.shape)
            conditions = " &&\n        ".join(self._alignment(variant)) or "1"
            refusal = self._refuse(
                f"this kernel needs tensors that are apart, not empty, and aligned to {VECTOR_BYTES} bytes"
            )
            body = [*self._divisor_checks(shapes), f"if ({conditions})", f"  {aligned}"]
            if not general:
                body += self._empty_grids(self.builds[self.choices[index][0]])
            body.append(general[0] if general else refusal)
            fits = ir.all_of([wide(scalars[name]) <= min(limit, 2**63 - 1) for name, limit in limits.items()])
            opening = "" if index == len(self.variants) - 1 else f"if ({self._number(fits)}) "
            lines += [f"{opening}{{ /* variant {index} */", *(f"  {line}" for line in body), "}"]
        return lines

    def _empty_grids(self, build: Build) -> list[str]:
        grids = [launch.grid for launch in build.lowered.plan.launches]
        empty = ir.all_of([~ir.all_of([extent > 0 for extent in grid]) for grid in grids])
        return [*self._divisor_checks([empty]), f"if ({self._number(empty)}) return 0;"]

    def _alignment(self, variant: Variant) -> list[str]:
        """The conditions under which a variant's aligned build may run."""
        signature = variant.signature
        given = {at: self.arguments[self.tensors[at]] for at in sorted(signature.used) if at < len(self.tensors)}
        regular = (each for at in sorted(signature.used) for each in ir.conjuncts(is_regular(signature.buffers[at])))
        return [
            *(f"(uintptr_t){name} % {VECTOR_BYTES} == 0" for name in given.values()),
            *dict.fromkeys(host_code(each, self.variables).within(COMPARISON) for each in regular),
            *(
                f"!gt_overlap({a}, gt_bytes_{a}, {b}, gt_bytes_{b})"
                for (first, a), (second, b) in combinations(given.items(), 2)
                if signature.written & {first, second}
            ),
        ]

    def _launches(self, index: int) -> str:
        """The function that evaluates one build's plan and runs it."""
        plan = self.builds[index].lowered.plan
        scratch = [f"gt_scratch_{each}" for each in range(len(plan.scratch_bytes))]
        pointers = [*(self.arguments[each] for each in self.tensors), *scratch, "gt_no_log"]
        maps = [each for launch in plan.launches for each in launch.maps]
        exprs = [*plan.scratch_bytes, *(extent for launch in plan.launches for extent in launch.grid)]
        lines = self._divisor_checks([*exprs, *(e for each in maps for e in (*each.extents, *each.strides_bytes))])
        for launch in plan.launches:
            if launch.cluster > 1:
                ragged = ir.all_of([*(extent > 0 for extent in launch.grid), ir.ne(launch.grid[0] % launch.cluster, 0)])
                refusal = self._refuse(f"the grid does not divide into clusters of {launch.cluster}")
                lines += [f"if ({self._number(ragged)}) {refusal}"] * (ragged is not ir.FALSE)
            for check in launch.checks:
                fails = ir.all_of([*(extent > 0 for extent in launch.grid), ~check.condition])
                lines.append(f"if ({self._number(fails)}) {self._refuse(failure_text(check.site.message))}")
        lines += [f"void *{name} = NULL;" for name in (*scratch, *["gt_no_log"] * bool(plan.log))]
        lines += [self._scalar(at) for at in sorted({at for launch in plan.launches for at in launch.scalars})]
        records = []
        for number, launch in enumerate(plan.launches):
            encoded = [f"gt_encoded_{number}[{each}]" for each in range(len(launch.maps))]
            if launch.maps:
                lines.append(f"gt_encoded_map gt_encoded_{number}[{len(encoded)}];")
                lines.append(f"const gt_tensor_map gt_maps_{number}[] = {{")
                lines += [f"  {self._map(each, name, pointers)}," for each, name in zip(launch.maps, encoded)]
                lines.append("};")
            passed = (
                *encoded,
                *(pointers[at] for at in launch.pointers),
                *(f"gt_scalar_{at}" for at in launch.scalars),
            )
            lines.append(f"void *gt_arguments_{number}[] = {braced(f'&{each}' for each in passed)};")
            fields = [self.first_kernels[index] + number, braced(map(self._number, launch.grid))]
            fields += [launch.threads, launch.shared_bytes, int(launch.cooperative), int(launch.dependent)]
            fields.append(f"gt_arguments_{number}")
            if "maps" in self._features:
                fields += [len(encoded), f"gt_maps_{number}" if encoded else "NULL"]
            records.append(f"  {braced(fields)},")
        lines += ["const gt_launch gt_launches[] = {", *records, "};"]
        run = f"gt_here, stream, gt_launches, {len(records)}"
        if scratch:
            sizes = (braced((f"&{name}", self._number(size))) for name, size in zip(scratch, plan.scratch_bytes))
            lines.append(f"const gt_scratch gt_buffers[] = {braced(sizes)};")
        lines.append(
            f"return gt_run_with_scratch({run}, gt_buffers, {len(scratch)});" if scratch else f"return gt_run({run});"
        )
        variant = next(at for at, each in enumerate(self.choices) if index in each)
        kind = "aligned" if self.choices[variant][0] == index else "any"
        return f"/* Variant {variant}, for {kind} tensors. */\n{self._static(f'gt_build_{index}', lines)}"

    def _scalar(self, position: int) -> str:
        """Declares a scalar in the type that the kernel takes it in."""
        var = (*self.program.scalars, ir.SM_COUNT)[position]
        value = "gt_here->sm_count" if var is ir.SM_COUNT else self.arguments[var]
        if var.dtype.is_float and var.dtype.bits < 32:
            return f"uint{var.dtype.bits}_t gt_scalar_{position} = {_narrowed(value, var.dtype)};"
        return f"{_c_type(var.dtype)} gt_scalar_{position} = ({_c_type(var.dtype)}){value};"

    def _map(self, plan: MapPlan, encoded: str, pointers: Sequence[str]) -> str:
        kind = Cuda.MAP_TYPES.get(plan.dtype, 0), Cuda.SWIZZLES.index(plan.swizzle_bytes), len(plan.extents)
        shape = (braced(map(self._number, each)) for each in (plan.extents, plan.strides_bytes, plan.box))
        box = plan.pixels or ir.PixelBox((), (), ())
        pixels = int(bool(plan.pixels)), *map(braced, (box.lower, box.upper, (1, *box.strides, 1)))
        return braced(
            (f"&{encoded}", f"&{pointers[plan.tensor]}", *kind, *shape, *pixels * ("im2col" in self._features))
        )
