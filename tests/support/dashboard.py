"""A real `gradwire dashboard` process, and its page in headless Chromium."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import tempfile
from urllib.parse import urlencode, urlsplit

import pytest
from selenium import webdriver

from support.ports import reserve_port
from support.server import BIN, eventually


class Dashboard:
    def __init__(self, *flags, port=0):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [BIN / "gradwire", "dashboard", f"--port={port or reserve_port()}", *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        line = self.process.stdout.readline()
        assert line.startswith("dashboard at "), self.log()
        self.url = line.split()[-1]
        self.port, self.root = urlsplit(self.url).port, urlsplit(self.url).path

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def request(self, path, method="GET", **headers):
        """Returns the response, with its `body`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method, path, headers=headers)
            response = link.getresponse()
            response.body = response.read()
            return response

    def poll(self, **query):
        return json.loads(self.request(f"{self.root}poll?{urlencode(query)}").body)

    def detail(self, subject="model/m", after=None):
        """What is new since the detail `after`. A loaded server may miss a poll, so it waits."""
        query = after["next"] if after else {}

        def whole_detail():
            answer = self.poll(subject=subject, **query)
            return all(each["state"] != "silent" for each in answer["servers"]) and answer["detail"]

        return eventually(whole_detail)

    def stop(self):
        was_running = self.process.poll() is None
        self.process.kill()
        self.process.wait()
        return was_running


class Browser:
    def __init__(self):
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (browser and driver):
            pytest.skip("needs chromium and chromedriver: apt-get install chromium chromium-driver")
        options = webdriver.ChromeOptions()
        options.binary_location = browser
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
        flags += " disable-component-update disable-sync disable-dev-shm-usage no-proxy-server"
        # Chromium refuses to start as root with its sandbox.
        flags += " no-sandbox" if os.geteuid() == 0 else ""
        for flag in flags.split():
            options.add_argument(f"--{flag}")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        # With the driver's path given, Selenium downloads nothing.
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))
        self.run = self.driver.execute_script

    def open(self, url, width=1400, height=900, scheme="light"):
        self.resize(width, height)
        self.use_scheme(scheme)
        self.driver.get(url)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def use_scheme(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        """The text of each visible element that matches, with its white space made single."""
        found = self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((node) => node.checkVisibility()).map((node) => node.innerText)",
            selector,
        )
        return [" ".join(text.split()) for text in found]

    def shows(self, selector, *phrases):
        """Waits until the elements that match show all the phrases."""
        try:
            eventually(lambda: all(each in " ".join(self.texts(selector)) for each in phrases), 60)
        except AssertionError:
            pytest.fail(f"{selector} has {self.texts(selector)}, not {phrases}: {self.errors()}")

    def errors(self):
        """Exceptions and refusals of the content policy. A failed poll is not among them."""
        entries = self.driver.get_log("browser")
        return [entry["message"] for entry in entries if "/poll?" not in entry["message"]]
