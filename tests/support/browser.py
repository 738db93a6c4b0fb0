"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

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

    def open(self, path, width=1200, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **metrics)
        self.events.clear()
        self.send("Page.navigate", url=path.resolve().as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def evaluate(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def mouse(self, action, x, y):
        button = "none" if action == "Moved" else "left"
        self.send(
            "Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, button=button, clickCount=1
        )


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
