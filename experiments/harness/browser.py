"""Open the page of `rlx view` in headless Chromium, for its benchmark and its tests."""

import os
import shutil

from selenium import webdriver

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
MISSING = None if CHROMIUM and DRIVER else "needs chromium and chromedriver on PATH"

_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
_FLAGS += "--disable-component-update --disable-sync"
_WHEN_DRAWN = """
const done = arguments[0];
const check = () => document.body.ariaBusy === "false" && [...charts.values()].every((x) => x.view.has_finished())
  ? requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000)))
  : setTimeout(check, 5);
check();
"""


def start() -> webdriver.Chrome:
    """Start a browser with a new profile and a laptop's screen. It keeps the console's messages and the requests."""
    assert CHROMIUM and DRIVER, MISSING
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start for root.
    for flag in [*_FLAGS.split(), *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    browser = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
    screen = {"width": 1440, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    return browser


def wait(browser: webdriver.Chrome) -> float:
    """Wait until the page has been drawn and painted, and return the seconds since the browser began to load it."""
    return browser.execute_async_script(_WHEN_DRAWN)
