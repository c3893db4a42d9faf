"""Finds the config that `--model` names."""

import json
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.roofline.shapes import PREFIX, shape_names, shape_path

_MAX_BYTES = 16 * 2**20  # a file of weights given by mistake is not read


def read_config(model: str) -> dict[str, Any]:
    """The config.json of a built-in shape, a file, a folder or a name on the hub."""
    path = _locate(model)
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is too large")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the model config {path}: {error.strerror}.", _remedy()) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a model's config.json: {error}.", _remedy()) from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a model's config.json: it holds no JSON object.", _remedy())
    return config


def _remedy() -> str:
    return f"Give --model a config.json, its folder, a hub name or a built-in shape: {', '.join(shape_names())}."


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    if shape := shape_path(model) or shape_path(PREFIX + model):  # gpt2's shape is the trained model's
        return shape
    if path.exists() or path.is_absolute() or path.suffix == ".json" or model.startswith((".", PREFIX)):
        raise UsageError(f"There is no model config at {model}.", _remedy())
    return _download(model)


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise HarnessError(
            f"{name} is no file or built-in shape, and a hub name needs huggingface_hub.",
            "Run `pip install huggingface_hub`, or give --model the path of the config.json.",
        ) from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors share no base class across its releases
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise HarnessError(f"Cannot get the config of {name} from the hub: {reason}.", _remedy()) from error
