"""Saves a PNG of a report's first screen, or of all of it. Needs the `dev` extra and Chromium or Chrome on the PATH."""

import shutil
from pathlib import Path

import click
from playwright.sync_api import sync_playwright

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_PATIENCE_MS = 180_000
_ALL_DRAWN = "html[aria-busy=false]"


@click.command(help=__doc__)
@click.argument("report", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("png", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--full", is_flag=True, help="The whole page.")
@click.option("--dark", is_flag=True, help="The dark theme.")
@click.option("--width", default=1280, show_default=True, help="Of the window, in CSS pixels.")
@click.option("--scale", default=2.0, show_default=True, help="Image pixels per CSS pixel.")
def main(report: Path, png: Path, full: bool, dark: bool, width: int, scale: float) -> None:
    executable = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if not executable:
        raise click.ClickException(f"None of {', '.join(_BROWSERS)} is on the PATH. Install one.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        page = browser.new_page(
            viewport={"width": width, "height": 800},
            device_scale_factor=scale,
            color_scheme="dark" if dark else "light",
            offline=True,
        )
        page.set_default_timeout(_PATIENCE_MS)
        page.goto(report.resolve().as_uri())
        page.wait_for_selector(_ALL_DRAWN)
        first = page.locator("section").first.bounding_box()
        height = first["y"] + first["height"] + 16 if first else 800
        clip = None if full else {"x": 0, "y": 0, "width": width, "height": height}
        page.screenshot(path=png, full_page=True, clip=clip)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
