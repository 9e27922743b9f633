"""The dashboard, in Chromium."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support import require_programs, wait_until
from support.admin import (
    CONGESTED,
    JITTERY,
    SLOW_RECEIVER,
    TOKEN,
    StagedAdmin,
    make_path,
    make_sample,
)
from warpbench.namespaces import find_program
from warpproxy.congestion import Verdict


@pytest.fixture(scope="module")
def browser():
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


def each(browser, selector, expression="element.innerText"):
    script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
    return browser.execute_script(script, selector)


def shows(browser, selector, expected):
    wait_until(lambda: each(browser, selector)[: len(expected)] == expected, 30, expected)


def test_the_page_follows_the_paths(browser):
    with StagedAdmin() as admin:
        browser.get(f"http://{admin.address}/")
        wait_until(lambda: "No paths yet" in each(browser, "#empty")[0], 30)

        admin.samples = [
            make_sample(age_s, Verdict.JITTER if age_s > 5 else Verdict.CONGESTION, 60e3, 41e3)
            for age_s in range(10, 0, -1)
        ]
        admin.paths = [make_path(1), make_path(2, **JITTERY), make_path(3, **CONGESTED)]
        shows(browser, ".peer", ["10.0.0.3", "10.0.0.2", "10.0.0.1"])
        shows(browser, "#trouble b", ["10.0.0.3"])
        worst = ".path:first-child"
        shows(browser, f"{worst} dd", ["40 ms", "35 ms", "0 µs", "90 Mbit/s", "congestion", "0%"])
        base, queue, _ = each(browser, f"{worst} .split i", "Number(element.style.flexGrow)")
        assert queue / base == pytest.approx(35 / 40, rel=0.01)
        assert each(browser, f"{worst} .rtt", "element.dataset.tone") == ["jitter", "congestion"]
        assert len(set(each(browser, f"{worst} .rtt", "getComputedStyle(element).stroke"))) == 2

        chart = browser.find_element(By.CSS_SELECTOR, ".chart")
        webdriver.ActionChains(browser).move_to_element(chart).perform()
        assert "RTT 60 ms, floor 41 ms" in each(browser, "output")[0]

        markup = "<img src=x>"
        admin.paths = [make_path(n) for n in range(1, 13)]
        admin.paths.append(make_path(99, **SLOW_RECEIVER, peer=markup))
        shows(browser, "#trouble b", [markup])
        assert each(browser, "main img") == []
        browser.find_element(By.ID, "next").click()
        shows(browser, ".peer", ["10.0.0.10", "10.0.0.11", "10.0.0.12"])

        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert {entry["name"].split("/")[2] for entry in loaded} == {admin.address}
        assert browser.get_log("browser") == []

        browser.find_element(By.ID, "peer").send_keys("10.0.0.7")
        shows(browser, ".peer", ["10.0.0.7"])
    wait_until(lambda: "does not answer" in each(browser, "#notice")[0], 30)


def test_light_and_dark_behind_a_token(browser):
    def brightness():
        return int(
            each(browser, "body", "getComputedStyle(element).backgroundColor")[0][4:].split(",")[0]
        )

    with StagedAdmin(listen="0.0.0.0:0", token=TOKEN) as admin:
        admin.paths = [make_path(1)]
        browser.get(f"http://operator:{TOKEN}@{admin.address}/")
        shows(browser, ".peer", ["10.0.0.1"])
        assert brightness() > 200
        dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
        assert brightness() < 50
        browser.find_element(By.ID, "theme").click()
        browser.refresh()
        shows(browser, ".peer", ["10.0.0.1"])
        assert brightness() > 200
