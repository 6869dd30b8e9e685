"""Finds the browser for the dashboard's tests. Run as a module, it prints the path."""

import os
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

SETTING = "SHRINKSHIP_CHROMIUM"
NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
ADVICE = f"""The dashboard's tests need Chromium or Chrome. Do one of these:
  sudo apt-get install chromium
  .venv/bin/playwright install chromium
  export {SETTING}=/path/to/chrome"""
# The tests reach nothing but their own server.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium(playwright):
    setting = os.environ.get(SETTING)
    for name in [setting] if setting else [*NAMES, playwright.chromium.executable_path]:
        if found := shutil.which(name):
            return Path(found)
    raise FileNotFoundError(f"{SETTING} is {setting!r}, which is no program.\n{ADVICE}" if setting else ADVICE)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        try:
            print(find_chromium(playwright))
        except FileNotFoundError as error:
            sys.exit(str(error))
