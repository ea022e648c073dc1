"""However a loop is written, it gives the right result, and the schedule and instructions of the plainest spelling."""

import functools
import re

import pytest
from forms import FORMS
from loop_fuzzer import CODES
from loop_fuzzer.checking import compiled, wrong_elements
from plainest import ATTENTION, INT4, MATMUL
from spellings import counted

HOPPER = "sim:sm_90a"
SCORES_PER_THREAD = 128 * 64 // 256  # in a step of ATTENTION
# The number of stages is compared through the shared memory, since a loop may ask for few and be given more.
OPTIMISATIONS = {*CODES, "mask-elided", "deferred-sum", "packed-conversion"} - {"more-stages", "fewer-stages"}
KINDS = {
    "wgmma": r"wgmma\.mma_async",
    "cp.async.cg": r"cp\.async\.cg",
    "cp.async.bulk.tensor.load": r"cp\.async\.bulk\.tensor\.\dd\.shared",
    "cp.async.bulk.tensor.store": r"cp\.(reduce\.)?async\.bulk\.tensor\.\dd\.global",
    "mbarrier": r"mbarrier\.",
    "setmaxnreg": r"setmaxnreg",
    "stmatrix": r"stmatrix",
}


def features(kernel):
    """The optimisations that applied, and the kinds of instruction that the kernel has."""
    kinds = {kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.stages["ptx"])}
    return kinds | (OPTIMISATIONS & {each.code for each in kernel.remarks})


def steps(kernel):
    return [[(step.role, step.stage) for step in loop.steps] for loop in kernel.schedule]


def slow(kernel):
    return {each.code for each in kernel.remarks if each.slow}


on_hopper = functools.cache(functools.partial(compiled, target=HOPPER))


@pytest.fixture
def assert_right(request):
    """On the simulated H100, or on the targets that `--target` names."""

    def run(source):
        for target in ",".join(request.config.getoption("target") or [HOPPER]).split(","):
            kernel = on_hopper(source) if target == HOPPER else compiled(source, target)
            assert wrong_elements(kernel, source, target) is None

    return run


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (MATMUL, {"products-in-flight", "persistent", "multicast", "tma-store"}),
        (ATTENTION, {"rotated", "ping-pong", "persistent", "mask-elided", "deferred-sum", "tma-store"}),
        (INT4, {"packed-conversion", "read-ahead"}),
    ],
    ids=["matmul", "attention", "int4"],
)
def test_the_plainest_spelling_takes_the_fast_path(assert_right, source, wanted):
    assert_right(source)
    assert {"producer", "wgmma", *wanted} - features(on_hopper(source)) == set()
    assert slow(on_hopper(source)) == set()


@pytest.mark.parametrize("name", FORMS)
def test_a_form_keeps_the_fast_path(assert_right, name):
    form = FORMS[name]
    assert_right(form.source())
    kernel, plainest = on_hopper(form.source()), on_hopper(form.plainest)
    lost = (features(plainest) - set(form.lacks) | set(form.needs)) - features(kernel)
    assert not lost, [str(each) for each in kernel.remarks]
    assert kernel.resources[0].spill_bytes == 0
    if not form.lacks:
        assert slow(kernel) == set()
        assert steps(kernel) == steps(plainest)
        assert kernel.resources[0].shared_bytes > plainest.resources[0].shared_bytes - 1024, "it has fewer stages"
    if not form.other_work:
        assert counted(kernel) == counted(plainest)


def in_sass(source, *opcodes):
    return len(re.findall(rf"\b({'|'.join(opcodes)})\b", on_hopper(source).stages["sass"]))


def test_a_separate_scale_costs_no_arithmetic_for_each_score():
    """ptxas fuses the plainest spelling's multiplications and subtractions, so only the SASS can be compared."""
    spelt, plainest = (
        in_sass(each, "FFMA", "FMUL", "FADD") for each in (FORMS["exp and a separate scale"].source(), ATTENTION)
    )
    assert spelt < plainest + SCORES_PER_THREAD // 2


def test_a_costly_masked_function_takes_no_branch_for_each_score():
    spelt, plainest = (in_sass(each, "BRA") for each in (FORMS["costly masked function"].source(), ATTENTION))
    assert spelt < plainest + SCORES_PER_THREAD // 2
