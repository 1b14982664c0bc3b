"""Reports in a real browser. Each test also fails on any message in the console, and on any request."""

import json
import re
import shutil

import pytest

import archive
from archive import migrations
from archive.report import kernels
from evolve.reporting import report
from tests.archive.reported import PRICED, ROOFED, changed_fixture, descendants

playwright = pytest.importorskip("playwright.sync_api", reason="the browser is driven by playwright")
expect = playwright.expect

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
HOSTILE = '</script><!--<img src=x onerror=alert(1)><a href="x">$a$ %{y}&lt;</a>'
ODD = f"{HOSTILE}\u2028<script>]]></noscript></pre>{{{{ 1 }}}}\\u003c`${{x}}`\U0001f600"

pytestmark = pytest.mark.skipif(not BROWSER, reason="no Chromium on PATH; install it with: apt-get install chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Writes a campaign's report, and opens it."""
    files, faults = [], []
    with browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("request", lambda request: request.url in files or faults.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))

        def open_it(out, **options):
            files.append(report(out, tmp_path / f"{len(files)}.html", **options).as_uri())
            page.goto(files[-1])
            page.wait_for_selector(".masthead")
            return page

        open_it.faults = faults
        yield open_it
    assert not faults


def side(page, name):
    page.get_by_role("tab", name=name).click()
    return page.locator("#kernel .panel")


def drawn(page, name):
    card = page.locator(f"#{name}")
    card.scroll_into_view_if_needed()
    card.locator(".main-svg").first.wait_for()
    return card


def test_a_click_or_a_key_shows_a_cells_kernel_lineage_evidence_and_reply(visit, tmp_path):
    evidence = json.dumps({"launches": 3, "profile": {"own": {"f": 0.25}, "library": {"aten::mm": 0.75}}})
    out = changed_fixture(
        tmp_path / "out",
        "UPDATE proposals SET cell = '2,3' WHERE language = 'opencl'",
        f"UPDATE proposals SET measurement = json_set(measurement, '$.evidence', json('{evidence}'))",
    )
    with archive.open(out) as opened:
        elites = opened.elites().query("device == 'another'").set_index("language")
        ported, steps = elites.loc["opencl"], opened.lineage(elites.id.opencl)
    page = visit(out)
    page.get_by_label("Device").select_option(label="another")
    page.get_by_role("button", name="memory tiled, roofline 0.6 or more").click()
    expect(page.locator("#kernel h2")).to_have_text(ported.id)
    assert page.locator("#kernel pre").text_content() == ported.source.rstrip("\n") + "\n"
    assert "import" in page.locator("#kernel .keyword").all_text_contents()
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == ported.source

    page.get_by_role("button", name="Enlarge").click()
    assert page.locator("#kernel").bounding_box()["width"] == page.locator("#elites").bounding_box()["width"]
    lineage = side(page, "Lineage")
    assert lineage.locator(".figures > :first-child").all_text_contents() == list(steps.id[::-1])
    added = [line for line in steps["diff"].iloc[-1].splitlines()[2:] if line.startswith("+")]
    expect(lineage.locator(".line.added")).to_have_text(added)
    gains = [text.removeprefix("gain ").removeprefix("about ") for text in lineage.locator(".gain").all_text_contents()]
    assert [float(text[:-1]) for text in gains] == pytest.approx(list(steps.gain.dropna()[::-1]), abs=0.006)
    expect(lineage.locator(".step", has=page.locator(".screened")).first).to_contain_text("gain about")
    for text in ("Bottleneck: library-calls", "75% of its time", "but not confirmed", "99% interval"):
        expect(side(page, "Evidence")).to_contain_text(text)
    expect(side(page, "Reply")).to_contain_text(ported.reply.splitlines()[0])

    page.locator(".square[aria-current=true]").press("ArrowLeft")
    expect(page.locator("#kernel h2")).to_have_text(elites.id.cpp)
    page.get_by_label("Language").select_option(label="OpenCL")
    expect(page.locator("button.square")).to_have_count(1)
    page.wait_for_url(f"**#{ported.id}")
    page.reload()
    expect(page.locator("#kernel h2")).to_have_text(ported.id)

    mark = drawn(page, "progress").locator(".trace").first.locator(".point").first.bounding_box()
    page.mouse.click(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    expect(page.locator("#kernel header")).to_contain_text("baseline")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_text_stays_text(visit, tmp_path):
    axes = json.dumps([{"name": "size", "of": "lines", "edges": [9], "labels": [HOSTILE] * 2}, "memory"])
    evidence = json.dumps({ODD: ODD, "profile": {"own": {ODD: 1}}})
    tables = ("runs", "proposals", "promotions", "llm_calls", "forecasts", "gates")
    changes = [
        PRICED,
        ROOFED,
        f"UPDATE tasks SET name = '{ODD}'; UPDATE runs SET stopped = '{ODD}'; UPDATE grids SET axes = '{axes}'",
        f"UPDATE devices SET kind = '{ODD}', specification = json_set(specification, '$.kind', '{ODD}') "
        "WHERE kind = 'replayed'",
        *(f"UPDATE {table} SET device = '{ODD}' WHERE device = 'replayed'" for table in tables),
        f"UPDATE llm_calls SET model = '{ODD}', reply = '{ODD}'; UPDATE OR IGNORE yields SET model = '{ODD}'",
        f"""UPDATE proposals SET note = '{ODD}', model = '{ODD}', source = source || id || '{ODD}', llm_call = 1,
            measurement = json_set(measurement, '$.notes', json_array('{ODD}'), '$.evidence', json('{evidence}'))""",
        """UPDATE proposals SET measurement = replace(measurement, '"evidence":{', '"evidence":{"odd":NaN,')
           WHERE mutator = 'inductor'""",
    ]
    name = "<img src=x onerror=alert(2)>"
    page = visit(changed_fixture(tmp_path / name, *changes), compare=changed_fixture(tmp_path / "<!--", *changes))
    assert page.title().startswith(name)
    page.locator("button.square").first.click()
    for tab in ("Kernel", "Lineage", "Evidence", "Reply"):
        expect(side(page, tab).locator("pre, li, .prose").first).to_contain_text(HOSTILE)
        assert ODD in page.locator("#kernel .panel").text_content()
    for part in (".masthead", "#results", ".subject", "#kernel .note", "#elites", "#yields", "#calls"):
        assert ODD in page.locator(part).text_content()
    assert HOSTILE in page.locator(".heat").text_content()
    drawn(page, "roofline")
    assert HOSTILE[:30] in drawn(page, "devices").locator(".xtick").first.text_content()
    assert f"{name}: {HOSTILE}" in drawn(page, "comparison").locator(".legendtext").first.text_content()
    page.get_by_role("tab", name="By money").first.click()
    mark = drawn(page, "progress").locator(".point").first.bounding_box()
    page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    expect(page.locator("#progress .hovertext")).to_contain_text(HOSTILE)
    drawn(page, "calibration")
    assert (page.locator("img, a").count(), page.locator("script").count()) == (0, 4)


def test_a_speed_up_says_how_well_it_is_known(visit, tmp_path):
    out = changed_fixture(
        tmp_path / "out",
        "UPDATE grids SET axes = '[]'; UPDATE proposals SET cell = '' WHERE cell NOT NULL",
        "UPDATE proposals SET depth = 'screen', speedup_low = 0.9 WHERE language = 'opencl'",
        "UPDATE proposals SET depth = 'full' WHERE device = 'another' AND language = 'cpp'",
    )
    page = visit(out)
    expect(page.locator("#verdict .badge")).to_have_text(["confirmed"])
    page.locator("#results tr", has_text="another").click()
    expect(page.locator("#verdict .lead")).to_contain_text("not confirmed")
    expect(page.locator(".square")).to_have_count(1)
    page.get_by_label("2 in this square").select_option(index=1)
    expect(page.locator("#kernel header .badge")).to_have_text(["screened", "no clear gain"])


def test_what_is_left_out_is_said(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "MOST_KERNELS", 20)
    page = visit(changed_fixture(tmp_path / "out", descendants(300, "iif(i = 300, hex(zeroblob(150000)), i)", "1")))
    expect(page.locator("#omissions")).to_contain_text(re.compile(r"the code of \d\d of 300 elites"))
    expect(side(page, "Kernel")).to_contain_text("Cut short by 100,000 characters")
    expect(page.get_by_role("button", name="Copy")).to_have_count(0)
    expect(side(page, "Lineage")).to_contain_text("Earlier steps are left out")
    page.get_by_label("c", exact=True).select_option(label="under 1")
    page.get_by_role("button", name="a 1 to under 2, b under 1,").click()
    expect(page.locator("#kernel")).to_contain_text("no room for this kernel")


def test_an_empty_campaign_and_one_with_only_a_baseline(visit, tmp_path):
    db = migrations.Database(tmp_path / "archive.db")
    migrations.migrate(db, tmp_path)
    db.close()
    page = visit(tmp_path)
    expect(page.locator("main")).to_contain_text("No run has begun")
    bare = changed_fixture(
        tmp_path / "bare",
        "DELETE FROM proposals WHERE mutator != 'baseline' OR device = 'another'",
        """UPDATE grids SET axes = '["memory"]'""",
        *(f"DELETE FROM {table}" for table in ("llm_calls", "forecasts", "gates", "yields")),
    )
    page = visit(bare)
    expect(page.locator("#verdict")).to_contain_text("Nothing has beaten the baseline")
    expect(page.locator("#grid")).to_contain_text("No kernel holds a cell yet")
    page.get_by_label("Device").select_option(label="another")
    expect(page.locator("#verdict")).to_contain_text("No result yet")


def test_the_policy_lets_no_other_script_run_and_nothing_load(visit, tmp_path):
    page = visit(changed_fixture(tmp_path / "out", "DELETE FROM runs"))
    refused = page.evaluate(
        """() => new Promise((resolve) => {
            const seen = [];
            addEventListener("securitypolicyviolation", (e) => seen.push(e.effectiveDirective) == 2 && resolve(seen));
            document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = true"}));
            fetch("data:,x").then(() => resolve([]), () => {});
            setTimeout(() => resolve(seen), 20000);
        })"""
    )
    assert sorted(refused) == ["connect-src", "script-src-elem"] and not page.evaluate("window.ran")
    page.close()
    visit.faults.clear()
