"""The report, clicked through in headless Chromium."""

import inspect
import itertools
import re
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.tools.inspect.sass import sass_rows
from glasstile.tools.timeline.events import Dropped, LaunchTimeline, Timeline
from glasstile.tools.timeline.lanes import Event

chromium = runpy.run_path(str(Path(__file__).with_name("chromium.py")))
attention = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "attention.py"))["attention"]
VIEWS = ("code", "time", "passes", "layouts", "memory", "barriers", "remarks", "traffic")
HOSTILE = '</script><img src=x onerror=alert(1)><!-- "it\'s" %s {0} ${x} $title \\ \N{SNOWMAN}'
CHOSEN = "#python .chosen"
n = T.dynamic("n")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    pytest.importorskip("selenium")
    if not chromium["BROWSER"] or not chromium["DRIVER"]:
        pytest.skip("the page is tested in Debian's chromium and chromium-driver")
    with chromium["start"](tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def page(browser):
    """No test may leave an error in the console, which is also where a request that was refused would show."""
    yield chromium["Page"](browser)
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def hopper(tmp_path_factory):
    kernel = gt.compile(attention(1, 2, 512, 128, False, (128, 128), threads=256), target="cuda:sm_90a")
    return kernel, kernel.report(tmp_path_factory.mktemp("report") / "attention.html")


def at(text):
    """The part of an address that chooses a line of attention."""
    lines, first = inspect.getsourcelines(attention)
    return f"line=attention.py:{first + next(index for index, line in enumerate(lines) if text in line)}"


def lit(page, stage):
    return page.text(f"[data-stage={stage}] .chosen")


def test_it_is_one_small_file(hopper):
    _, path = hopper
    assert [each.name for each in path.parent.iterdir()] == [path.name] and path.stat().st_size < 5_000_000
    assert not re.search(r"\b(src|href)=|@import|url\(", path.read_text("utf-8"))


def test_a_python_line_lights_its_code_in_every_listing(page, hopper):
    page.open(hopper[1])
    assert page.texts(".chosen") == []
    page.click("#python .row", "T.gemm(q, k")
    for stage, word in {"ir": "wgmma", "source": "wgmma", "ptx": "wgmma.mma_async", "sass": "HGMMA"}.items():
        assert word in lit(page, stage)
    assert "wgmma m64n128k16" in page.text("#inspector")

    page.click("#python .row", "score[i, j] = T.exp2")
    assert "MUFU.EX2" in lit(page, "sass") and "HGMMA" not in lit(page, "sass") and "ex2" in lit(page, "ptx")
    page.press("ARROW_DOWN")
    assert "T.reduce_sum" in page.text(CHOSEN)
    page.press("ESCAPE")
    assert page.texts(".chosen") == []


@pytest.mark.parametrize(
    ("stage", "word"),
    [("ir", "tma"), ("source", "cp.async.bulk.tensor"), ("ptx", "cp.async.bulk"), ("sass", "UTMALDG")],
)
def test_an_instruction_leads_back_to_its_python_line(page, hopper, stage, word):
    page.open(hopper[1], at("T.copy(V["))
    row = page.find(f"[data-stage={stage}] .chosen", word)
    page.press("ESCAPE")
    assert page.texts(CHOSEN) == []
    row.find_element("css selector", "span").click()
    assert "T.copy(V[" in page.text(CHOSEN)


def test_a_listing_can_be_narrowed_to_the_line_and_can_show_an_earlier_stage(page, hopper):
    page.open(hopper[1], at("T.gemm(q, k"))
    page.click("[data-stage=sass] .only")
    assert page.texts("[data-stage=sass] .row") == page.texts("[data-stage=sass] .chosen") != []
    page.click("[data-stage=ir] option", "traced")
    assert re.fullmatch(r"\s*gemm\(q, k, score, .*\)", lit(page, "ir"))


def test_the_passes_are_stepped_through_as_diffs(page, hopper):
    kernel, path = hopper
    page.open(path)
    page.visit("passes")
    assert page.texts("[data-pass] .grow") == list(kernel.stages)[:-3]
    page.click("[data-pass=place_barriers]")
    added = page.texts("[data-view=passes] .added")
    assert added and all("barrier" in each and each in kernel.stages["place_barriers"] for each in added)
    assert "unchanged lines" in page.text("[data-view=passes] .gap")
    assert page.text(".purpose") and page.text(".purpose") != "The program as written."
    page.press("ARROW_LEFT")
    assert page.text("[data-view=passes] h2") == "allocate_shared"
    page.click("[data-view=passes] .choice", "Whole program")
    assert page.texts("[data-view=passes] .gap") == []


def test_a_fragment_is_drawn_as_the_manual_gives_it(page, hopper):
    """PTX ISA, the D fragments of wgmma: a warp holds 16 rows, and a lane two columns of every eight."""
    page.open(hopper[1], "view=layouts")
    page.click("[data-tile=score]")
    threads = np.array(page.texts(".cell"), int).reshape(16, -1)
    row, column = np.indices(threads.shape)
    np.testing.assert_array_equal(threads, row % 8 * 4 + column % 8 // 2)
    page.click("[data-mode=register]")
    registers = np.array(page.texts(".cell"), int).reshape(16, -1)
    assert len(set(zip(threads.flat, registers.flat))) == threads.size

    page.point(page.find(".picture canvas"), 20, 20)
    row, column, thread = map(int, re.match(r"score\[(\d+), (\d+)\] +thread (\d+)", page.text(".readout")).groups())
    assert row > 64 and thread == row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    assert "score = T.alloc_fragment" in page.text(CHOSEN)


def test_a_shared_tile_is_drawn_with_its_swizzle(page, hopper):
    page.open(hopper[1], "view=layouts")
    page.click("[data-tile=q]")
    banks = np.array(page.texts(".cell"), int).reshape(16, -1)
    row, column = np.indices(banks.shape)
    np.testing.assert_array_equal(banks, (column // 8 ^ row % 8) * 4 + column % 8 // 2)


def test_memory_barriers_resources_remarks_and_traffic(page, hopper):
    kernel, path = hopper
    page.open(path)
    page.visit("memory")
    assert {"q32 KiB", "k64 KiB", "v64 KiB"} <= set(page.texts(".map .block"))
    page.click(".map .step", at("T.copy(Q[").partition(":")[2])
    assert "T.copy(Q[" in page.text(CHOSEN)

    page.visit("barriers")
    row = page.find("[data-view=barriers] tr", "k must have landed").text
    assert re.search(r"after\s+\d+\s*T\.copy\(K.*before\s+\d+\s*T\.gemm\(q, k", row, re.DOTALL)

    text = page.visit("remarks")
    assert f"Registers{kernel.resources[0].registers}" in text
    assert kernel.remarks and all(each.message.replace("`", "") in text for each in kernel.remarks)

    assert "block 0 on tensors of zeros." in page.visit("traffic")
    page.click("[data-view=traffic] tr", f"{512 * 128 * 2 // 32:,} sectors, ideal")
    assert "T.copy(K[" in page.text(CHOSEN)


def test_the_address_keeps_the_view_and_the_line(page, hopper):
    page.open(hopper[1])
    page.click("#python .row", "T.clear(mix)")
    page.visit("barriers")
    page.browser.refresh()
    assert "T.clear(mix)" in page.text(CHOSEN) and page.text("[aria-selected=true]").startswith("Barriers")


def columns(step):
    @T.prim_func
    def spread(X: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32 * step,), "float32")
            lane = T.get_thread_binding()
            tile[lane * step] = X[lane]
            X[lane] = tile[(31 - lane) * step]

    return spread


def test_a_family_opens_at_the_variant_that_the_arguments_launch(page, tmp_path):
    kernel = gt.compile(gt.dispatch([({"n": 32}, columns(1)), ({}, columns(8))]), target="sim")
    page.open(kernel.report(tmp_path / "page.html", np.zeros(64, np.float32)))
    assert "7 bank conflicts, up to 8-way, in 8 passes" in page.visit("traffic")
    assert len(page.texts("#python .row .dot.warn")) == 3  # the two conflicts, and the grid of one block
    page.click("#variant option", "variant 0")
    assert "Nothing was simulated" in page.visit("traffic")


def test_amd(page, tmp_path):
    page.open(gt.compile(columns(1), target="hip:gfx942").report(tmp_path / "page.html"))
    page.click("#python .row", "= X[lane]")
    assert page.texts(".quarters h2") == ["IR", "HIP", "AMDGCN"] and "ds_write" in lit(page, "amdgcn")


def test_a_kernel_that_does_nothing_or_fits_no_chip_still_has_every_view(page, tmp_path):
    @T.prim_func
    def idle(X: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            pass

    for function, words in ((idle, "no barriers"), (columns(4096), "error[")):
        page.open(gt.compile(function, target="sim").report(tmp_path / "page.html"))
        texts = [page.visit(view) for view in VIEWS]
        assert all(texts) and words in "".join(texts)


def test_hostile_text_stays_text(page, tmp_path):
    source = tmp_path / '<b>it\'s "$x" 100%.py'
    source.write_text(
        "import glasstile.language as T\n"
        "@T.prim_func\n"
        "def odd(X: T.Tensor((32,), 'int32')):\n"
        "    with T.Kernel(1, threads=32):\n"
        f"        X[T.get_thread_binding()] = 1  # {HOSTILE}\n"
        f"        T.device_assert(X[0] == 2, {HOSTILE!r})\n",
        "utf-8",
    )
    kernel = gt.compile(runpy.run_path(str(source))["odd"], target="sim:sm_90a")
    page.open(kernel.report(tmp_path / "page.html", np.zeros(32, np.int32)))
    page.click("#python .row", "= 1")
    assert HOSTILE in page.text(CHOSEN) and "STG" in lit(page, "sass") and source.name in page.text("#inspector")
    texts = {view: page.visit(view) for view in VIEWS}
    assert f"until it stopped: assertion failed: {HOSTILE}" in texts["traffic"]
    assert page.texts("img") == [] and len(page.texts("script")) == 2


def test_a_kernel_and_a_captured_tile_show_themselves_in_a_notebook(page, tmp_path):
    @T.prim_func
    def show(X: T.Tensor((4, 4), "int32")):
        with T.Kernel(1, threads=32):
            T.print(X[2:4, 1:3], msg=HOSTILE)

    with gt.capture() as prints:
        gt.compile(show, target="sim")(np.arange(16, dtype=np.int32).reshape(4, 4))
    frame = gt.compile(columns(1), target="sim")._repr_html_()
    assert frame.isascii()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{frame}{prints._repr_html_()}", "utf-8")
    page.open(tmp_path / "notebook.html")
    assert page.texts("td") == ["9", "10", "13", "14"] and page.texts("th") == ["", "1", "2", "2", "3"]
    assert page.texts("img") == [] and HOSTILE in page.text("body")

    page.browser.switch_to.frame(0)
    page.click("#python .row", "= X[lane]")
    assert "STS" in lit(page, "sass")
    page.browser.switch_to.default_content()


def test_a_path_that_is_none_or_cannot_be_written(tmp_path):
    kernel = gt.compile(columns(1), target="sim")
    with pytest.raises(gt.ArgumentError, match="needs a path"):
        kernel.report(np.zeros(32, np.float32))
    with pytest.raises(gt.Error, match="cannot be written"):
        kernel.report(tmp_path)


def is_in_view(page, selector):
    script = """const { left, top, height } = document.querySelector(arguments[0]).getBoundingClientRect();
        return document.querySelector(arguments[0]).contains(document.elementFromPoint(left + 30, top + height / 2))"""
    return bool(page.texts(selector)) and page.browser.execute_script(script, selector)


def test_each_wgmma_has_its_product_s_line_and_a_subroutine_has_none(hopper):
    binary = hopper[0].variants[0][1].build().binary
    rows = sass_rows(binary.image, binary.assembly)
    products = Counter(row.loc.text.split(",")[0] for row in rows if row.text.startswith("HGMMA"))
    assert len(products) == 2 and all(name.startswith("T.gemm(") for name in products)
    assert len(set(products.values())) == 1  # with these tiles the two are as large
    subroutines = list(itertools.dropwhile(lambda row: not row.text.startswith("$"), rows))
    assert subroutines and not any(row.loc for row in subroutines)


def test_the_header_has_the_consumers_registers(page, hopper):
    page.open(hopper[1])
    most = max(int(each, 16) for each in re.findall(r"USETMAXREG.*0x(\w+)", hopper[0].stages["sass"]))
    assert f"{most} registers ({hopper[0].resources[0].registers} at launch)" in page.text("#figures")


def test_keys_pick_the_rows_of_a_listing(page, hopper):
    page.open(hopper[1], at("T.gemm(q, k"))
    page.browser.execute_script("document.querySelector('[data-stage=sass] .scroller').focus()")
    page.press("ENTER")
    rows, lines = [page.text("[data-stage=sass] .cursor.chosen")], {page.text(CHOSEN)}
    while len(lines) == 1:
        page.press("ARROW_DOWN")
        rows.append(page.text("[data-stage=sass] .cursor.chosen"))
        lines.add(page.text(CHOSEN))
    page.press("ARROW_UP")
    assert all(rows) and page.text("[data-stage=sass] .cursor") == rows[-2] and "T.gemm(q, k" in page.text(CHOSEN)


def test_a_changed_address_is_followed_and_scrolled_to(page, hopper):
    page.open(hopper[1])
    page.browser.set_window_size(1280, 520)
    try:
        page.visit("barriers")
        line = page.texts("[data-view=barriers] tr td:first-child .quiet")[-1]
        page.browser.execute_script("location.hash = arguments[0]", f"view=traffic&{at('T.clear(mix)')}")
        assert "T.clear(mix)" in page.text(CHOSEN) and page.text("[aria-selected=true]") == "Traffic"
        page.browser.execute_script("location.hash = arguments[0]", f"view=barriers&line={line}")
        assert is_in_view(page, "[data-view=barriers] tr.chosen")
        tabs = page.find("#tabs")
        assert tabs.size["height"] < 40 and tabs.get_property("scrollWidth") == tabs.get_property("clientWidth")
    finally:
        page.browser.set_window_size(1600, 1000)


def test_dimmed_lines_can_be_read_in_both_themes(page, hopper):
    def luminance(colour):
        parts = np.array(re.findall(r"\d+", colour)[:3], float) / 255
        return np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]

    page.open(hopper[1])
    for _ in range(2):
        row = page.find("#python .row:not([data-place])")
        colours = row.value_of_css_property("color"), page.find("#python").value_of_css_property("background-color")
        dark, light = sorted(map(luminance, colours))
        assert (light + 0.05) / (dark + 0.05) >= 4.5 and row.value_of_css_property("opacity") == "1"
        page.click("#theme")


@T.prim_func
def two_launches(X: T.Tensor((4, 2048), "float32"), Picks: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=128, name="scale"):
        wide, staged = T.alloc_fragment((4, 2048), "float32"), T.alloc_shared((4, 2048), "float32")
        T.annotate_layout({wide: T.Fragment((4, 2048), forward_thread_fn=lambda i, j: j // 4 % 128)})
        T.copy(X, staged)
        for i, j in T.Parallel(4, 2048):
            wide[i, j] = staged[3 - i, j] * 2
        T.copy(wide, X)
    with T.Kernel(1, threads=64, name="pick"):
        t, table = T.get_thread_binding(), T.alloc_local((512,), "float32")
        for k in T.serial(512):
            table[k] = X[1, k * 4 + t % 4]
        X[0, t] = table[Picks[t]]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    arguments = np.zeros((4, 2048), np.float32), np.full(64, 512, np.int32)
    return gt.compile(two_launches, target="sim:sm_80").report(tmp_path_factory.mktemp("two") / "two.html", *arguments)


def test_a_key_goes_to_the_next_launch(page, two):
    page.open(two)
    assert "128 threads" in page.text("#figures")
    page.press("]")
    assert "64 threads" in page.text("#figures") and 'name="pick"' in page.text(CHOSEN)
    assert "kernel pick" in page.text("[data-stage=ir] .row") and "pick" in page.text("[data-stage=sass] .row")
    page.press("[")
    assert 'name="scale"' in page.text(CHOSEN)


def test_local_memory_has_a_size_and_lines(page, two):
    page.open(two)
    assert "2 KiB of local memory" in page.visit("remarks")
    page.click("[data-view=remarks] tr", "= table[Picks[t]]")
    assert "1 load from local memory" in page.text("#inspector")


def test_a_simulation_that_stopped_says_so_in_every_view(page, two, hopper):
    page.open(two)
    assert "stopped early" in page.find("#stopped").text and "index 512" in page.text("#stopped")
    page.click("#stopped .link")
    assert "table[Picks[t]]" in page.text(CHOSEN) and "incomplete" in page.visit("traffic")
    page.open(hopper[1])
    assert not page.find("#stopped").is_displayed() and "incomplete" not in page.visit("traffic")


def test_an_element_is_typed_or_pinned_anywhere_in_a_tile(page, two):
    page.open(two, "view=layouts")
    page.click("[data-tile=wide]")
    page.find("input.element").send_keys("3, 2047\n")
    page.point(page.find(".picture canvas"))
    assert re.match(r"wide\[3, 2047\] +thread 127 .*register 63", page.text(".readout"))
    page.click(".unpin")
    page.click("[aria-label='Earlier columns']")
    assert "Columns 1,024 to 1,535 of 2,048" in page.text("figcaption")
    page.click(".picture canvas")
    pinned = page.text(".readout")
    page.point(page.find(".picture canvas"), 40, 0)
    assert "pinned" in pinned and page.text(".readout") == pinned

    page.click("[data-tile=staged]")
    page.find("input.element").send_keys("staged[4, 0]\n")
    assert page.texts("input[aria-invalid=true]") and page.text(".readout").startswith("staged[0, 0]")


def bars(page, role):
    """The left edge, width and text of each bar in the lane of a role's threads."""
    page.texts("a")
    script = "return [...arguments[0].children].map((e) => [e.offsetLeft, e.offsetWidth, e.textContent])"
    return page.browser.execute_script(script, page.find(f".lane:not(.engine)[data-role='{role}']"))


def test_the_timeline_and_the_schedule_lead_to_their_python_lines(page, hopper):
    kernel, path = hopper
    page.open(path, "view=time")
    assert re.fullmatch(r"[\d.]+ us, predicted for the H100", page.text(".headline"))
    assert "measured" not in page.text("[data-view=time]").replace("not measured", "")
    second = at("T.gemm(weight").partition(":")[2]
    page.click(".lane[data-role='consumer 1'] .kind-product", second)
    assert "T.gemm(weight" in page.text(CHOSEN) and "T.gemm(weight" in page.text(".schedule tr.chosen")
    assert re.search(r"consumer 1: product in flight at line \d+, [\d,]+ cycles", page.text(".timeline .readout"))
    assert re.search(r"predictedconsumer 0: .*\d+% product", page.text("#inspector"))

    (loop,) = kernel.schedule
    cells = np.array(page.texts(".schedule td")).reshape(-1, 4)
    steps = sorted(loop.steps, key=lambda each: each.order)
    assert [(role, int(stage), int(re.match(r"\d+", line)[0])) for _, role, stage, line in cells] == [
        (each.role, each.stage, each.line) for each in steps
    ]
    page.click(".schedule tr", "T.copy(V[")
    assert "T.copy(V[" in page.text(CHOSEN) and page.texts(".lane[data-role=producer] .kind-load.chosen")


def test_a_measured_timeline_is_drawn_to_scale_and_can_be_moved(page, hopper, tmp_path):
    kernel, _ = hopper
    load, product = (next(s.location for s in kernel.schedule[0].steps if s.order == order) for order in (0, 1))
    events = [
        event
        for block, start in itertools.product((0, 7), range(0, 400_000, 400))
        for event in (
            Event(block, "consumer", "wait", start, start + 100, (product,), load, "the load of `k`"),
            Event(block, "consumer", "product", start + 100, start + 400, (product,)),
        )
    ]
    launch = LaunchTimeline("attend", 0, 250, 2, (*events,), (Dropped(7, "consumer", 500, 400_000, 500_000),))
    page.open(kernel.report(tmp_path / "m.html", timeline=Timeline(True, "Card", (launch,))), "view=time")
    assert page.text(".headline") == "250.0 us, measured on the Card" and "events=2500" in page.text(".note")
    assert [each.strip() for each in page.texts(".shares td:first-child")] == ["75% product", "25% wait"]
    widths = [width for _, width, _ in bars(page, "consumer")]
    assert len(widths) == 36 and sum(widths[1::2]) / sum(widths[::2]) == pytest.approx(3, rel=0.1)

    page.click(".controls .icon", "+")
    page.click(".controls .icon", "+")
    assert 9 <= len(bars(page, "consumer")) <= 10 and f"for {load.line}" in page.texts(".kind-wait")
    before = int(page.texts(".axis span")[0].replace(",", ""))
    page.press("ARROW_RIGHT")
    assert 0 < (moved := int(page.texts(".axis span")[0].replace(",", ""))) - before < 2000
    page.drag(page.find(".lane"), 200)
    assert int(page.texts(".axis span")[0].replace(",", "")) < moved and page.texts(CHOSEN) == []

    page.click("#python .row", "T.copy(K[")
    assert len(page.texts(".event.awaits")) == len(page.texts(".event.kind-wait")) > 0
    page.click(".controls option", "block 7")
    page.click(".controls .choice", "Whole block")
    assert len(page.texts(".event.kind-dropped")) == 1 and len(bars(page, "consumer")) < 1000


def test_a_finding_leads_to_its_line_and_the_timeline_follows_the_launch(page, two):
    page.open(two, "view=time")
    page.click(".findings tr", "local-memory")
    assert "table[" in page.text(CHOSEN) and "local memory" in page.text("#inspector")
    assert page.text(".controls option:checked").startswith("launch 0: scale")
    page.press("]")
    assert page.text(".controls option:checked").startswith("launch 1: pick")


def test_without_its_sizes_no_time_is_shown_and_another_kernel_s_timeline_is_refused(page, tmp_path):
    kernel = gt.compile(columns(1), target="sim:sm_80")
    page.open(kernel.report(tmp_path / "n.html"), "view=time")
    assert "depends on n" in page.text("[data-view=time]") and page.texts(".event") == []
    page.open(kernel.report(tmp_path / "n.html", timeline=kernel.timeline(n=4096)), "view=time")
    assert "predicted for" in page.text(".headline") and page.texts(".event")
    for wrong in ("trace.json", Timeline(True, "Card", (LaunchTimeline("other", 0, 1, 1, ()),))):
        with pytest.raises(gt.ArgumentError, match="timeline"):
            kernel.report(tmp_path / "n.html", timeline=wrong)
