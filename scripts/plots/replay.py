#!/usr/bin/env python3
"""Takes docs/replay.png, the README's picture of the demo's page. It needs Chromium."""

import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    subprocess.run([ROOT / "scripts/install", "chromium"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        cli = ["cargo", "run", "--quiet", f"--manifest-path={ROOT}/cli/Cargo.toml", "--"]
        subprocess.run([*cli, "demo", "shop", "--no-open"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        browser = ["chromium", "--headless", "--disable-background-networking", "--disable-component-update"]
        browser += [f"--user-data-dir={folder}/profile", "--hide-scrollbars", "--window-size=1100,1190"]
        if os.geteuid() == 0:
            browser.append("--no-sandbox")
        page = Path(folder, "shop/report.html").as_uri()
        subprocess.run([*browser, f"--screenshot={ROOT}/docs/replay.png", page], check=True)


if __name__ == "__main__":
    main()
