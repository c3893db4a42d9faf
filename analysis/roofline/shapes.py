"""The built-in model shapes: configs that run with random weights and need no download."""

from importlib import resources
from pathlib import Path

PREFIX = "random:"
_HUB_NAMES = {"gpt2"}  # without the prefix, these mean the trained model


def _shapes() -> dict[str, Path]:
    folder = Path(str(resources.files("harness.profiles"))) / "shapes"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def shape_names() -> list[str]:
    return [PREFIX + name for name in _shapes()]


def shape_path(name: str) -> Path | None:
    """The config of `random:NAME`. The prefix may be left out where the hub has no model of that name."""
    return None if name in _HUB_NAMES else _shapes().get(name.lower().removeprefix(PREFIX))
