"""Headless Chromium, driven by selenium. Both programs come from PATH, so nothing is downloaded."""

import os
import shutil

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--window-size=1600,1000"),
    "--host-resolver-rules=MAP * ~NOTFOUND",  # the pages are files, and the browser has no business with any host
)
BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")


def start(profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom Chromium does not start with its sandbox
    for flag in (*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


class Page:
    """A report in a browser. Rows are drawn as they come into view, so each look first lets the drawing catch up."""

    def __init__(self, browser):
        self.browser = browser

    def open(self, path, fragment=""):
        self.browser.get("about:blank")
        self.browser.get(f"{path.as_uri()}#{fragment}")

    def _settle(self):
        self.browser.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(arguments[0])))"
        )

    def texts(self, selector):
        self._settle()
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.browser.execute_script(script, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def find(self, selector, holding=""):
        self._settle()
        script = "return [...document.querySelectorAll(arguments[0])].find((e) => e.textContent.includes(arguments[1]))"
        found = self.browser.execute_script(script, selector, holding)
        assert found, f"no {selector} holds {holding!r}"
        return found

    def click(self, selector, holding=""):
        self.find(selector, holding).click()

    def press(self, key):
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.browser).send_keys(getattr(Keys, key, key)).perform()

    def point(self, element, right=0, down=0):
        """Moves the mouse to that many pixels from the element's centre."""
        from selenium.webdriver import ActionChains

        ActionChains(self.browser, duration=0).move_to_element_with_offset(element, right, down).perform()

    def drag(self, element, right):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser, duration=0).drag_and_drop_by_offset(element, right, 0).perform()

    def visit(self, view):
        """Gives the text of that tab."""
        self.click(f"[data-tab={view}]")
        return self.text(f"[data-view={view}]")
