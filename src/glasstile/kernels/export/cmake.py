"""The build files of an export. Each kernel has its own, so that several can share a folder."""

from __future__ import annotations

from glasstile.isa.chips import Chip
from glasstile.kernels.export.c_text import BANNER
from glasstile.runtime.toolchains.amd import CLANG_NAMES

PROJECT = f"""\
# {BANNER}
cmake_minimum_required(VERSION 3.18)
project(glasstile_kernels C)
file(GLOB kernels CONFIGURE_DEPENDS "${{CMAKE_CURRENT_LIST_DIR}}/*.cmake")
list(FILTER kernels EXCLUDE REGEX "/cmake_install.cmake$")
foreach(kernel IN LISTS kernels)
  include("${{kernel}}")
endforeach()
"""

_CUDA = """\
find_library(CUDA_DRIVER NAMES cuda libcuda.so.1 PATHS /usr/local/cuda/lib64/stubs REQUIRED)
find_package(Threads REQUIRED)
add_library(@NAME@ STATIC "${CMAKE_CURRENT_LIST_DIR}/@NAME@.c")
target_link_libraries(@NAME@ PUBLIC "${CUDA_DRIVER}" Threads::Threads)
set_target_properties(@NAME@ PROPERTIES POSITION_INDEPENDENT_CODE ON)
"""

_HIP = """\
find_program(HIP_CLANG NAMES @CLANGS@ NAMES_PER_DIR
  HINTS "$ENV{ROCM_PATH}/llvm/bin" /opt/rocm/llvm/bin REQUIRED)
find_library(HIP_RUNTIME amdhip64 HINTS "$ENV{ROCM_PATH}/lib" /opt/rocm/lib REQUIRED)
add_custom_command(OUTPUT @NAME@.o DEPENDS "${CMAKE_CURRENT_LIST_DIR}/@NAME@.hip" VERBATIM
  COMMAND "${HIP_CLANG}" -x hip --offload-arch=@CHIP@ -nogpuinc -nogpulib -std=c++17 -O3 -munsafe-fp-atomics -fPIC
    -c "${CMAKE_CURRENT_LIST_DIR}/@NAME@.hip" -o @NAME@.o)
add_library(@NAME@ STATIC @NAME@.o)
target_link_libraries(@NAME@ PUBLIC "${HIP_RUNTIME}")
set_target_properties(@NAME@ PROPERTIES LINKER_LANGUAGE C)
"""
_INCLUDES = 'target_include_directories(@NAME@ PUBLIC "${CMAKE_CURRENT_LIST_DIR}")\n'


def library(name: str, chip: Chip) -> str:
    text = f"# {BANNER} It defines the static library `{name}`.\n{_HIP if chip.vendor == 'amd' else _CUDA}{_INCLUDES}"
    return text.replace("@NAME@", name).replace("@CHIP@", chip.name).replace("@CLANGS@", " ".join(CLANG_NAMES))
