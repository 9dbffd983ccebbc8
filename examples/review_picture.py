"""Takes the README's picture: the review page's grid, above one open image. Needs Chromium."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

PORT, WIDTH, OPENED = 3002, 1320, "camera.png"


def capture(page: Page, height: int) -> Image.Image:
    page.set_viewport_size({"width": WIDTH, "height": height})
    page.wait_for_function("() => [...document.images].every((each) => each.complete)")
    return Image.open(io.BytesIO(page.screenshot()))


def shoot(picture: Path) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{PORT}")
        card = page.locator("article", has_text=OPENED)
        card.wait_for()
        grid = capture(page, 480)
        card.click()
        page.wait_for_selector("#tokens:not(:empty)")
        opened = capture(page, 540)
    both = Image.new("RGB", (WIDTH, grid.height + 4 + opened.height), "grey")
    both.paste(grid)
    both.paste(opened, (0, both.height - opened.height))
    both.save(picture, quality=80, method=6)


def main(project: str, picture: str) -> None:
    command = [sys.executable, "-m", "caption_assets", "review", "--project", project]
    with subprocess.Popen([*command, "--port", str(PORT)], stderr=subprocess.PIPE) as server:
        try:
            while not (line := server.stderr.readline()).startswith(b"Open "):
                sys.stderr.buffer.write(line)
                if not line:
                    sys.exit("The server has not started.")
            shoot(Path(picture))
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
