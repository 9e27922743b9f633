"""The dashboard, in Chromium."""

import os
import re
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from support import require_programs, wait_until
from support.admin import (
    CONGESTED,
    JITTERY,
    SLOW_RECEIVER,
    TOKEN,
    StagedAdmin,
    judged,
    make_bottleneck,
    make_coverage,
    make_path,
    make_sample,
    make_transfers,
)
from warpbench.namespaces import find_program
from warpproxy.admin import api
from warpproxy.congestion import Verdict
from warpproxy.diagnosis.incidents import Change
from warpproxy.diagnosis.minutes import Minute
from warpproxy.diagnosis.paths import Diagnosis
from warpproxy.packets.service import Report


@pytest.fixture(scope="module")
def chromium():
    require_programs("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = str(find_program("chromium"))
    for flag in ("headless", "disable-gpu", "disable-dev-shm-usage", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1280,900")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    service = webdriver.ChromeService(str(find_program("chromedriver")))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.get("about:blank")
    chromium.get_log("browser")
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


@pytest.fixture
def admin():
    with StagedAdmin() as staged:
        staged.samples = [
            make_sample(age_s, Verdict.JITTER if age_s > 5 else Verdict.CONGESTION, 60e3, 41e3)
            for age_s in range(10, 0, -1)
        ]
        yield staged


def visit(browser, admin, fragment=""):
    # The page's timers run ten times as fast, so that no test waits a second for each refresh.
    source = "{ const wait = setTimeout; window.setTimeout = (work, ms) => wait(work, ms / 10) }"
    added = browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": source})
    browser.get(f"http://{admin.address}/{fragment}")
    browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", added)


def click(browser, selector):
    browser.find_element(By.CSS_SELECTOR, selector).click()


def use_a_phone(browser):
    screen = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)


def boxes(browser, selector):
    return each(browser, selector, "element.getBoundingClientRect().toJSON()")


def says(browser, selector, words):
    wait_until(lambda: words in "".join(each(browser, selector)), 30, words)


def each(browser, selector, expression="element.innerText"):
    script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
    return browser.execute_script(script, selector)


def shows(browser, selector, expected):
    wait_until(lambda: each(browser, selector) == expected, 30, expected)


def test_the_first_screen_answers_three_questions(browser, admin):
    visit(browser, admin)
    says(browser, "#empty", "No paths yet")
    shows(browser, "#answers b", ["Not measured", "Idle", "None"])
    says(browser, "#gain", "--holdout 10")

    admin.measure(make_transfers(3))
    admin.paths = [make_path(n, **CONGESTED, bottleneck_id=1) for n in (1, 2, 3)]
    admin.bottlenecks = [make_bottleneck(1, admin.paths, is_full=True, state="new", reason="why")]
    says(browser, "#gain b", "× as fast")  # noqa: RUF001
    shows(browser, "#uplink b, #trouble b", ["Yes", "The shared uplink"])
    assert max(box["bottom"] for box in boxes(browser, "#answers > div")) < 300
    click(browser, "#gain-details summary")
    says(browser, "#gain-details table", "192.0.2.0/24\tfaster")
    click(browser, "#bottlenecks summary")
    says(browser, "#bottlenecks table", "new: why")

    markup = "<img src=x>"
    admin.paths = [*admin.paths, make_path(99, **SLOW_RECEIVER, peer=markup)]
    shows(browser, "#trouble b", [markup])
    assert each(browser, "main img") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"].split("/")[2] for entry in loaded} == {admin.address}
    assert browser.get_log("browser") == []


def test_downloads_and_tunnels_get_a_card_each(browser, admin):
    reports = [
        Report("download", "192.0.2.7", "reordering", "Overtaken.", "Put in order.", {}),
        Report("pair", "192.0.2.8", "silent", "<img src=x>", "Plain forwarding.", {}),
    ]

    async def view():
        return {"reports": [asdict(report) for report in reports]}

    admin.runtime.admin_views["packets"] = view
    visit(browser, admin)
    shows(browser, "#packets h3", ["192.0.2.7", "192.0.2.8"])
    shows(browser, "#packets .words", ["Overtaken. Put in order.", "<img src=x> Plain forwarding."])
    reports.clear()
    wait_until(lambda: each(browser, "#packets", "element.hidden") == [True], 30)


def test_a_cards_figures_agree_with_its_words_and_outlast_a_quiet_spell(browser, admin):
    steady = make_sample(0, Verdict.JITTER, 50e3, 55e3)
    admin.samples = [
        replace(steady, age_s=tenths / 10, queue_us=1000, jitter_us=9000)
        for tenths in range(30, 0, -1)
    ]
    recent = judged(make_path(1, **JITTERY | {"jitter_us": 9000, "queue_us": 1000})).recent
    admin.changes[1] = {"recent": recent, "diagnosis": Diagnosis.JITTER}
    admin.paths = [make_path(1, **CONGESTED | {"base_rtt_us": 12_000, "delivery_rate_bps": 1})]
    visit(browser, admin)
    says(browser, ".finding", "Jitter, not congestion: the RTT varies by 9.0 ms")
    shows(browser, ".path dd", ["40 ms", "1.0 ms", "9.0 ms", "90 Mbit/s", "network", "0%"])
    base, _, jitter = each(browser, ".split i", "Number(element.style.flexGrow)")
    assert jitter / base == pytest.approx(9 / 40, rel=0.01)

    admin.changes.clear()
    admin.paths = [make_path(1, idle_s=6)]
    shows(browser, ".diagnosis", ["Idle"])
    chart = browser.find_element(By.CSS_SELECTOR, ".chart")
    webdriver.ActionChains(browser).move_to_element(chart).perform()
    says(browser, "output", "RTT 50 ms, floor 50 ms")


def test_the_list_holds_still_until_it_is_told_to_sort(browser, admin):
    use_a_phone(browser)
    admin.paths = [make_path(1, **CONGESTED), *(make_path(n) for n in range(2, 13))]
    visit(browser, admin)
    first_page = [f"10.0.0.{n}" for n in range(1, 11)]
    shows(browser, ".peer", first_page)
    shows(browser, "#gain b", ["Not measured"])
    places = boxes(browser, ".path")

    admin.paths = [*(make_path(n) for n in range(1, 12)), make_path(12, **CONGESTED)]
    shows(browser, "#trouble b", ["10.0.0.12"])
    shows(browser, ".path:first-child .diagnosis", ["Healthy"])
    assert (each(browser, ".peer"), boxes(browser, ".path")) == (first_page, places)
    click(browser, "#sort")
    shows(browser, ".peer", ["10.0.0.12", *first_page[:9]])
    click(browser, "#next")
    shows(browser, ".peer", ["10.0.0.10", "10.0.0.11"])


def test_a_peer_is_chosen_by_a_click_a_part_of_its_address_or_the_url(browser, admin):
    admin.paths = [make_path(n, delivered_bytes=5_000_000) for n in (1, 12, 251)]
    visit(browser, admin, "#search=0.0.0.1")
    shows(browser, ".peer", ["10.0.0.1", "10.0.0.12"])
    click(browser, ".path:first-child .finding")
    shows(browser, ".peer", ["10.0.0.1"])
    says(browser, "#past", "it got 5.0 MB")
    assert browser.current_url.endswith("#peer=10.0.0.1")
    browser.back()
    shows(browser, ".peer", ["10.0.0.1", "10.0.0.12"])
    browser.find_element(By.ID, "peer").send_keys(Keys.BACKSPACE * 3, "1.")
    shows(browser, ".peer", ["10.0.1.1"])
    assert browser.current_url.endswith("#search=0.0.1.")


@pytest.mark.slow
def test_a_pause_keeps_its_data_and_is_honest_about_an_outage(browser, admin):
    admin.paths = [make_path(n, **JITTERY) for n in range(1, 9)]
    visit(browser, admin)
    shows(browser, ".diagnosis", ["Jitter"] * 8)
    click(browser, "#pause")
    admin.paths = [make_path(n) for n in range(1, 9)]
    click(browser, ".path:nth-child(2) .peer")
    shows(browser, ".peer, .diagnosis", ["10.0.0.2", "Jitter"])
    click(browser, "#all")
    shows(browser, ".diagnosis", ["Jitter"] * 8)
    click(browser, "#pause")
    shows(browser, ".diagnosis", ["Healthy"] * 8)

    browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    admin.call(admin.server.stop())
    says(browser, "#notice", "does not answer. These figures are ")
    wait_until(lambda: re.search("[1-9][0-9]* s old; trying again", each(browser, "#notice")[0]))
    assert browser.execute_script("return scrollY") > 500
    assert 0 < boxes(browser, "#notice")[0]["top"] < 100
    click(browser, "#pause")
    says(browser, "#notice", "the page is paused")


def test_a_chart_is_read_by_keys_or_a_tap_on_a_narrow_phone(browser, admin, monkeypatch):
    use_a_phone(browser)
    admin.paths = [make_path(1, **CONGESTED, peer="2001:db8:1234:5678:9abc:def0:1234:5678")]
    monkeypatch.setattr(api, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    admin.changes[1] = {"earlier": [(994.5, Diagnosis.JITTER)]}
    visit(browser, admin)
    says(browser, ".diagnosis", "Congestion")
    assert each(browser, ".rtt", "element.dataset.tone") == ["jitter", "congestion"]
    assert len(set(each(browser, ".rtt", "getComputedStyle(element).stroke"))) == 2
    assert browser.execute_script("return document.documentElement.scrollWidth") == 320
    controls = boxes(browser, "button, input, summary, a[href]")
    assert min(box["height"] for box in controls if box["width"]) >= 44

    browser.execute_script("document.querySelector('.chart').scrollIntoView()")
    [chart] = boxes(browser, ".chart")
    for share, verdict in ((0.2, "jitter"), (0.55, "jitter"), (0.95, "congestion")):
        finger = {"x": chart["x"] + share * chart["width"], "y": chart["y"] + 60}
        for kind, points in (("touchStart", [finger]), ("touchEnd", [])):
            browser.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
            )
        says(browser, "output", f"{verdict}\nRTT 60 ms, floor 41 ms")
        [reading] = boxes(browser, "output")
        assert 0 <= reading["left"] < reading["right"] <= 320

    browser.find_element(By.CSS_SELECTOR, ".peer").send_keys(Keys.TAB)
    says(browser, "output", "1.0 s ago")
    browser.switch_to.active_element.send_keys(Keys.HOME, Keys.ARROW_RIGHT)
    says(browser, "output", "9.0 s ago: jitter")


# WCAG's ratio between an element's text and the nearest background behind it.
CONTRAST = """{
  const pen = document.createElement("canvas").getContext("2d");
  const luminance = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let behind = element;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
    behind = behind.parentElement;
  const ratio = luminance(getComputedStyle(element).color)
    / luminance(getComputedStyle(behind).backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


def test_every_badge_can_be_read_in_both_themes(browser, admin):
    admin.samples = []
    kinds = [{}, JITTERY, CONGESTED, JITTERY | {"verdict": Verdict.BOTH}, SLOW_RECEIVER]
    admin.paths = [make_path(n, **kind) for n, kind in enumerate([*kinds, {"idle_s": 9}])]
    visit(browser, admin)
    wait_until(lambda: len(set(each(browser, ".diagnosis"))) == 6, 30)
    for theme in ("light", "dark"):
        browser.execute_script(f"document.documentElement.dataset.theme = '{theme}'")
        assert min(each(browser, ".badge, dt, #answers b, .meta, .action", CONTRAST)) >= 4.5


@pytest.mark.slow
def test_light_and_dark_behind_a_token(browser):
    def brightness():
        return int(
            each(browser, "body", "getComputedStyle(element).backgroundColor")[0][4:].split(",")[0]
        )

    with StagedAdmin(listen="0.0.0.0:0", token=TOKEN) as admin:
        admin.paths = [make_path(1)]
        browser.get(f"http://operator:not-the-token@{admin.address}/")
        assert each(browser, "#answers") == []
        browser.get(f"http://operator:{TOKEN}@{admin.address}/")
        shows(browser, ".peer", ["10.0.0.1"])
        browser.find_element(By.ID, "peer").send_keys("10.")
        assert browser.current_url.endswith("#search=10.")
        assert brightness() > 200
        dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
        assert brightness() < 50
        browser.find_element(By.ID, "theme").click()
        browser.refresh()
        shows(browser, ".peer", ["10.0.0.1"])
        assert brightness() > 200


def test_a_chart_of_jitter_has_a_floor_under_the_rtt_and_a_level_base(browser, admin):
    admin.samples = [
        replace(make_sample(age_s, Verdict.CONGESTION, 60e3, 41e3), base_rtt_us=4000 * age_s)
        for age_s in range(13, 2, -1)
    ]
    admin.paths = [make_path(1, **JITTERY)]
    visit(browser, admin)
    shows(browser, ".diagnosis", ["Jitter"])
    rtt, floor, base = (
        each(browser, f".chart .{line}", "(({ y, height }) => [y, height])(element.getBBox())")[0]
        for line in ("rtt", "floor", "base")
    )
    assert (floor[0] - rtt[0] > 15, 0 < base[0] - floor[0] < 3, base[1]) == (True, True, 0)
    assert each(browser, '.chart [data-part="queue"]') == []


def test_a_tap_on_the_troubled_peer_brings_its_card_into_view(browser, admin):
    use_a_phone(browser)
    peer = "2001:db8:1234:5678:9abc:def0:1234:5678"
    admin.paths = [make_path(1), make_path(2, **CONGESTED, peer=peer)]
    visit(browser, admin)
    shows(browser, "#trouble b", [peer])
    for _ in range(2):
        browser.execute_script("scrollTo(0, 0)")
        assert boxes(browser, ".path")[0]["top"] > 500
        click(browser, "#trouble a")
        shows(browser, ".peer", [peer])
        wait_until(lambda: 60 <= boxes(browser, ".path")[0]["top"] < 300)


def test_after_a_restart_the_worst_come_first_again(browser, admin):
    admin.server._link.started_s -= 3600
    admin.paths = [make_path(1, **CONGESTED), make_path(2)]
    visit(browser, admin)
    shows(browser, ".peer", ["10.0.0.1", "10.0.0.2"])
    admin.server._link.started_s = time.monotonic()
    admin.paths = [make_path(1, peer="10.0.0.2"), make_path(2, peer="10.0.0.1")]
    says(browser, "#about", " s")
    admin.paths = [make_path(1, peer="10.0.0.3"), make_path(2, **CONGESTED, peer="10.0.0.9")]
    shows(browser, ".peer", ["10.0.0.9", "10.0.0.3"])


def test_all_peers_are_there_when_one_was_chosen_before_the_pause(browser, admin):
    admin.paths = [make_path(n) for n in (1, 2, 3)]
    visit(browser, admin, "#peer=10.0.0.2")
    shows(browser, ".peer", ["10.0.0.2"])
    click(browser, "#pause")
    click(browser, "#all")
    shows(browser, ".peer", ["10.0.0.1", "10.0.0.2", "10.0.0.3"])


def test_coverage_is_shown_and_so_is_a_failing_gain_route(browser, admin):
    admin.runtime.admin_views["coverage"] = make_coverage
    visit(browser, admin)
    says(
        browser, "#coverage", "6.0% of connections, and 25% of bytes. Direct: no room 90%, bypassed"
    )

    async def without_ebpf():
        return await make_coverage() | {"problem": "no eBPF"}

    admin.runtime.admin_views["coverage"] = without_ebpf
    says(browser, "#coverage", "All connections go direct: no eBPF.")
    shows(browser, "#gain b", ["Not measured"])
    admin.call(admin.gain.ask(lambda ledger: setattr(ledger, "report", None)))
    says(browser, "#gain", "refuses (Internal Server Error) when asked for the gain")
    assert each(browser, "#notice", "element.hidden") == [True]


def test_an_incident_is_found_in_a_range_of_time(browser, admin):
    then_s = time.time() - 7200
    lossy = Minute(int(then_s // 60), "", 6_000_000, 4000, 1200, 1, 50_000, 0, 0, 0, 10, "loss")
    admin.gain.keep([lossy], [Change(then_s, "2001:db8::7", "loss", "<b>Lossy</b>")])
    visit(browser, admin)
    click(browser, "#history summary")
    says(browser, "#extent", "The uplink has no figures")
    Select(browser.find_element(By.ID, "range")).select_by_visible_text("6 hours")
    says(browser, "#extent", "in trouble for 10 s")
    says(browser, "#history table", "2001:db8::7\t<b>Lossy</b>")
    assert each(browser, "#history rect", "element.dataset.tone") == ["loss"] * 3
    click(browser, "#history svg")
    says(browser, "#reading", "Rate 800 kbit/s, RTT 50 ms, Loss 30%")
