"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

import base64
import contextlib
import json
import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]

KEYS = {"Backspace": 8, "Tab": 9, "Enter": 13, " ": 32, "End": 35, "Home": 36}
KEYS |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}


class Tab:
    def __init__(self, process):
        self.process, self.session, self.events, self.unread = process, {}, [], b""
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "the browser has gone"
            self.unread += chunk
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def send(self, method, **parameters):
        request = {"id": 1, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (reply := self.receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def open(self, path, width=1280, height=900, dark=False):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **metrics)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.send("Emulation.setEmulatedMedia", features=[scheme])
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        self.events.clear()
        self.send("Page.navigate", url=path.resolve().as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def back(self):
        history = self.send("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] - 1]
        self.events.clear()
        self.send("Page.navigateToHistoryEntry", entryId=entry["id"])
        while not self.seen("Page.frameStoppedLoading"):
            self.receive()

    def evaluate(self, expression):
        settings = {"returnByValue": True, "awaitPromise": True}
        reply = self.send("Runtime.evaluate", expression=expression, **settings)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """What can be read of each element that is shown, with plain spaces."""
        shown = f"[...document.querySelectorAll({selector!r})].filter(x => x.checkVisibility())"
        return [" ".join(x.split()) for x in self.evaluate(f"{shown}.map(x => x.innerText)")]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def box(self, selector):
        """Where the first such element is in the window, after scrolling to it if need be."""
        found = f"document.querySelector({selector!r})"
        self.evaluate(f"{found}.scrollIntoView({{block: 'nearest'}})")
        return self.evaluate(f"{found}.getClientRects()[0].toJSON()")

    def point(self, selector, across=0.5, down=0.5):
        box = self.box(selector)
        return box["left"] + across * box["width"], box["top"] + down * box["height"]

    def mouse(self, action, x, y, button="left"):
        event = {"type": f"mouse{action}", "x": x, "y": y, "button": button, "clickCount": 1}
        self.send("Input.dispatchMouseEvent", **event)

    def click(self, point, button="left"):
        self.mouse("Moved", *point, "none")
        self.mouse("Pressed", *point, button)
        self.mouse("Released", *point, button)

    def drag(self, start, end):
        self.mouse("Pressed", *start)
        for point in ([(a + b) / 2 for a, b in zip(start, end)], end):
            self.mouse("Moved", *point)
        self.mouse("Released", *end)

    def tap(self, point):
        touches = [{"x": point[0], "y": point[1]}]
        self.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=touches)
        self.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def press(self, *keys):
        """Each is a character, or a name in `KEYS`."""
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            event = {"key": key, "windowsVirtualKeyCode": KEYS.get(key, 0)}
            self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.send("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text):
        """As a paste and one last key, since the page is drawn again after each."""
        if text[:-1]:
            self.send("Input.insertText", text=text[:-1])
        self.press(*text[-1:])

    def tab_to(self, selector):
        for _ in range(200):
            if self.evaluate(f"document.activeElement.matches({selector!r})"):
                return
            self.press("Tab")
        raise AssertionError(f"the Tab key does not reach {selector}")

    def screenshot(self, height=None):
        """A PNG of the window, or of the page down to `height`."""
        clip = {"x": 0, "y": 0, "width": self.evaluate("innerWidth"), "height": height, "scale": 1}
        settings = {"clip": clip, "captureBeyondViewport": True} if height else {}
        return base64.b64decode(self.send("Page.captureScreenshot", **settings)["data"])


@contextlib.contextmanager
def open_browser(profile):
    # Chromium reads commands on descriptor 3 and answers on 4.
    redirected = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*redirected, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
