import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from printed import build, local, program, tensor, unrolled

from glasstile import codegen, ir
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import CHIPS
from glasstile.isa.extern import ExternCall
from glasstile.isa.nvidia import sync
from glasstile.runtime import toolchains
from glasstile.runtime.toolchains import amd, nvidia_libraries

WHERE = Location("some folder/user.py", 12)
OUT = tensor("out", ir.INT32, 128)
BOTH_VENDORS = ["sm_80", pytest.param("gfx942", marks=pytest.mark.clang)]


def storing(value=12345):
    return program([OUT], [ir.Store(OUT, (ir.THREAD,), ir.Const(value), loc=WHERE)])


def calling(function, **options):
    return program([OUT], [ir.Call(ExternCall(function, 1, False), (ir.Address(OUT, [0]),), loc=WHERE)], **options)


def failure(function, *args, **options):
    with pytest.raises(CompileError) as caught:
        function(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    "chip", [pytest.param(n, marks=[pytest.mark.clang] * (c.vendor == "amd")) for n, c in CHIPS.items()]
)
def test_every_chip_builds_and_the_result_survives_json(chip):
    binary = build(storing(), chip)
    assert binary.image.startswith(b"\x7fELF") and chip in binary.assembly
    assert binary.usage["main_kernel"].registers > 0
    assert toolchains.Binary.from_json(json.loads(json.dumps(binary.to_json())), binary.image) == binary


@pytest.mark.parametrize("chip", BOTH_VENDORS)
def test_an_array_in_memory_shows_as_stack(chip):
    table = local("table", ir.INT32, 512)
    fill = unrolled(512, lambda i: ir.Store(table, (i,), i * ir.THREAD))
    kernel = program([OUT], [fill, ir.Store(OUT, (ir.THREAD,), ir.Load(table, [ir.Load(OUT, [ir.THREAD])]))])
    assert build(kernel, chip).usage["main_kernel"].stack_bytes >= 2048


@pytest.mark.parametrize("chip", BOTH_VENDORS)
def test_threads_get_their_own_results(chip):
    with ThreadPoolExecutor(4) as pool:
        images = [binary.image for binary in pool.map(lambda value: build(storing(value), chip), [1, 2, 3, 1])]
    assert len(set(images)) == 3 and images[0] == images[3]


def test_source_for_an_older_chip_assembles_for_a_newer():
    sass = toolchains.disassemble(build(storing(), "sm_80", assemble_for="sm_90a").image, lines=True)
    assert ("sm_90a" in sass or "EF_CUDA_SM90" in sass) and 'user.py", line 12' in sass


@pytest.mark.parametrize("chip", BOTH_VENDORS)
def test_an_error_in_c_is_shown_at_the_python_line(chip):
    error = failure(build, calling("no_such_function"), chip)
    assert error.locations == [WHERE] and "no_such_function" in error.message


def test_an_error_in_ptx_is_shown_at_the_python_line():
    prelude = '__device__ __forceinline__ void f(int *) { asm volatile("add.u32 nothing, 1, 2;"); }'
    error = failure(build, calling("f", prelude=prelude), "sm_80")
    assert error.locations == [WHERE] and "add.u32 nothing" in str(error)


@pytest.mark.parametrize(
    ("chip", "wrong"),
    [("sm_80", 'asm("bad.op;");'), ("sm_80", "?;"), pytest.param("gfx942", "?;", marks=pytest.mark.clang)],
)
def test_an_error_in_edited_source_is_shown_at_its_own_line(chip, wrong):
    source = codegen.device_source(storing(), CHIPS[chip])
    text = source.text.replace("12345;", f"12345;\n\n{wrong}")
    error = failure(toolchains.build, text, CHIPS[chip], source.entries, source_file="edited.cu")
    assert error.locations == [("edited.cu", text.split("\n").index(wrong) + 1)]


@pytest.fixture(params=["ptxas", "nvJitLink"])
def assembler(request, monkeypatch):
    if not toolchains.available()[request.param]:
        pytest.skip(f"{request.param} is not installed")
    if request.param == "nvJitLink":
        monkeypatch.setattr(nvidia_libraries, "find_program", lambda name: None)


@pytest.mark.usefixtures("assembler")
def test_edited_ptx_is_what_gets_built():
    binary = build(storing(), "sm_90a", rewrite_ptx=lambda text: text.replace("12345", str(0x7E57AB1E)))
    assert (0x7E57AB1E).to_bytes(4, "little") in binary.image
    assert binary.usage["main_kernel"].registers > 0
    broken = binary.assembly.replace("ret;", "rot;")
    error = failure(build, storing(), "sm_90a", ptx=broken, ptx_file="edited.ptx")
    assert error.locations == [("edited.ptx", broken[: broken.index("rot;")].count("\n") + 1)]


def test_a_renamed_kernel_is_missed():
    source = codegen.device_source(storing(), CHIPS["sm_80"])
    error = failure(toolchains.build, source.text.replace("main_kernel", "other"), CHIPS["sm_80"], source.entries)
    assert "main_kernel" in error.message


def test_performance_notes_are_kept():
    kernel = program([OUT], [ir.Call(sync.SetMaxRegisters(40, increase=False)), ir.Store(OUT, (ir.THREAD,), ir.ONE)])
    source = codegen.device_source(kernel, CHIPS["sm_90a"])
    unbounded = source.text.replace("__launch_bounds__(128, 1)", "")
    (note,) = toolchains.build(unbounded, CHIPS["sm_90a"], source.entries).notes
    assert note.code.startswith("C75") and "setmaxnreg" in note.message


def test_a_prelude_may_use_the_vendors_types():
    if not any((folder / "cuda_fp16.h").exists() for folder in nvidia_libraries.include_folders()):
        pytest.skip("CUDA's headers are not installed")
    data, result = tensor("data", ir.FLOAT16, 128), ir.Var("result", ir.FLOAT16)
    prelude = "__device__ __half f(const __half *at, __half x) { return __hmul(*at, x); }"
    inputs = (ir.Address(data, [ir.THREAD]), ir.Load(data, [0]))
    call = ir.Call(ExternCall("f", 2, True), inputs, (result,))
    assert (
        "mul.f16"
        in build(program([data], [call, ir.Store(data, (ir.THREAD,), result)], prelude=prelude), "sm_80").assembly
    )


def test_missing_tools_say_what_to_install(monkeypatch):
    ptx = build(storing(), "sm_80").assembly
    monkeypatch.setattr(nvidia_libraries, "find_library", lambda pattern: None)
    monkeypatch.setattr(nvidia_libraries, "find_program", lambda name: None)
    monkeypatch.setattr(nvidia_libraries, "_nvrtc", nvidia_libraries._nvrtc.__wrapped__)
    monkeypatch.setattr(amd, "_clang", lambda: None)
    assert 'target="sim"' in failure(build, storing(), "sm_80").fix
    assert "nvidia-nvjitlink" in failure(build, storing(), "sm_80", ptx=ptx).fix
    assert "nvidia-cuda-nvdisasm" in failure(toolchains.disassemble, b"").fix
    assert "clang-19" in failure(build, storing(), "gfx942").fix
    assert not any(toolchains.available().values())
