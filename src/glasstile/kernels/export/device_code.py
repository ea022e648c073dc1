"""The end of an exported source file: cubins as arrays, or HIP kernels as source."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

from glasstile.codegen.hip import PREAMBLE
from glasstile.diagnostics.line_directives import DIRECTIVE
from glasstile.kernels.compile.build import Build
from glasstile.kernels.export.c_text import braced, function

_HIP_WARNINGS = ("unused-variable", "unused-but-set-variable", "unused-parameter", "uninitialized", "pass-failed")


def device_code(name: str, builds: Sequence[Build]) -> str:
    images = [build.binary.loadable for build in builds]  # for HIP too, so that what is written compiles
    return _hip_kernels(name, builds) if builds[0].chip.vendor == "amd" else _embedded(images)


def _hip_kernels(name: str, builds: Sequence[Build]) -> str:
    """Each build has a namespace, and its kernels get names that no other export has."""
    parts = ["", PREAMBLE, *(f'#pragma clang diagnostic ignored "-W{each}"' for each in _HIP_WARNINGS)]
    kernels = []
    for index, build in enumerate(builds):
        renamed = {entry: f"{name}_{index}_{entry}" for entry in build.lowered.entries}
        kernels += [f"(const void *)gt_{name}_code_{index}::{each}" for each in renamed.values()]
        parts += ["", *re.findall(r"^\s*#\s*include.*", build.source, re.MULTILINE)]
        parts += [f"#define {entry} {new}" for entry, new in renamed.items()]
        lines = build.source.replace(f"{PREAMBLE}\n\n", "").splitlines()
        parts += [
            f"namespace gt_{name}_code_{index} {{",
            *(each for each in lines if not DIRECTIVE.match(each)),
            "}",
        ]
        parts += [f"#undef {entry}" for entry in renamed]
    table = ("static const void *const kernels[] = {", *(f"  {each}," for each in kernels), "};")
    return "\n".join(
        (*parts, "", function("static const void *gt_kernel(int index)", (*table, "return kernels[index];")))
    )


def _embedded(images: Sequence[bytes]) -> str:
    """As little-endian words, which compile quickly and are aligned."""
    parts = [""]
    for index, image in enumerate(images):
        words = [f"{word:#x}" if word else "0" for (word,) in struct.iter_unpack("<Q", image + bytes(-len(image) % 8))]
        rows = (",".join(words[start : start + 6]) + "," for start in range(0, len(words), 6))
        parts += [f"static const uint64_t gt_cubin_{index}[] = {{", *rows, "};\n"]
    table = f"static const void *const images[] = {braced(f'gt_cubin_{index}' for index in range(len(images)))};"
    return "\n".join((*parts, function("static const void *gt_image(int index)", (table, "return images[index];"))))
