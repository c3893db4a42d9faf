"""The page's main paths in Firefox. `test_page` has the rest, in Chromium."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from harness.analysis.report.formats import page
from tests.conftest import TOOLS, missing

PATIENCE_S = 180  # for a busy machine


def firefox(downloads):
    path = os.pathsep.join([str(TOOLS / "firefox/bin/FirefoxApp"), str(TOOLS / "firefox/bin"), os.environ["PATH"]])
    browser, driver = (shutil.which(name, path=path) or missing(f"No {name}") for name in ("firefox", "geckodriver"))
    options = webdriver.FirefoxOptions()
    options.binary_location = browser
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def test_it_draws_keeps_the_choice_pans_and_saves(served, tmp_path):
    (tmp_path / "report.html").write_text(page.render(*served), encoding="utf-8")
    with firefox(tmp_path) as browser:
        wait = WebDriverWait(browser, PATIENCE_S, poll_frequency=0.1)

        def find(selector):
            return wait.until(lambda _: browser.find_element("css selector", selector))

        def start_s():
            return browser.execute_script("return arguments[0]._fullLayout.xaxis.range[0]", find(".timeline"))

        browser.get((tmp_path / "report.html").as_uri())
        Select(find("#cell")).select_by_visible_text("rate 40")
        browser.refresh()
        find("html[aria-busy=false]")
        assert "rate 40" in find(".glance:not([hidden])").text
        assert find("tbody tr:not([hidden])").text.startswith("rate 40")
        assert "► request" in find("[data-option]:not([hidden]) .plot").text
        before_s = start_s()
        find(".timeline").send_keys(Keys.ARROW_RIGHT)
        assert 5 < before_s < start_s()
        find(".save").send_keys(Keys.ENTER)
        wait.until(lambda _: any(b"SLO, 200 ms" in path.read_bytes() for path in tmp_path.glob("*-load_ttft.svg")))
