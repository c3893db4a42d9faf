"""Which releases of other packages are installed."""

import contextlib
from importlib import metadata


def installed(*distributions: str) -> dict[str, str]:
    """The versions of those that are installed, found without importing them."""
    found = {}
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
