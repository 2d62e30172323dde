"""Show a page in a real browser."""

import re
import shutil
import subprocess

import pytest

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def rendered(page, extra=""):
    if not BROWSER:
        pytest.skip("needs Chromium")
    page.write_text(page.read_text() + extra)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={page.parent / 'browser'}",
    ]
    result = subprocess.run(
        [BROWSER, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    return re.sub(r"(?s)<script.*?</script>", "", result.stdout)
