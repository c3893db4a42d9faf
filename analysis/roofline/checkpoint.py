"""Reads what `--model` names: its config, its quantization's own file, and its tensors' headers. No weights."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.roofline.shapes import PREFIX, shape_names, shape_path
from harness.analysis.runfolder.tensors import TensorRow, tensor_table

_MAX_BYTES = 16 * 2**20  # a file of weights given by mistake is not read
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CONFIG = "config.json"
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")  # ModelOpt, GPTQ, AWQ


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: list[TensorRow]  # empty if they could not all be read


def read_checkpoint(model: str) -> Checkpoint:
    """`model` is a built-in shape, a file, a folder or a name on the hub."""
    local = _locate(model)
    path = local or _download(model)
    config = _read_json(path)
    if path.name != _CONFIG:  # the files beside it may be another model's
        return Checkpoint(config, [])
    if not config.get("quantization_config"):
        if not local:
            _download_quantization(model)
        if beside := [file for name in _QUANTIZATION_FILES if (file := path.with_name(name)).is_file()]:
            config["quantization_config"] = _read_json(beside[0])
    return Checkpoint(config, _local_tensors(path.parent) or ([] if local else _hub_tensors(model)))


def _read_json(path: Path) -> dict[str, Any]:
    what, remedy = "a model's config.json", _remedy()
    if path.name in _QUANTIZATION_FILES:
        what, remedy = "a quantization config", "Correct it, or fetch it again from the checkpoint."
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is too large")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the model config {path}: {error.strerror}.", remedy) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not {what}: {error}.", remedy) from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not {what}: it holds no JSON object.", remedy)
    return config


def _remedy() -> str:
    return f"Give --model a config.json, its folder, a hub name or a built-in shape: {', '.join(shape_names())}."


def _locate(model: str) -> Path | None:
    """None for a name on the hub."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if (path / _CONFIG).is_file():
        return path / _CONFIG
    if shape := shape_path(model) or shape_path(PREFIX + model):  # gpt2's shape is the trained model's
        return shape
    if path.exists() or path.is_absolute() or path.suffix == ".json" or model.startswith((".", PREFIX)):
        raise UsageError(f"There is no model config at {model}.", _remedy())
    return None


def _local_tensors(folder: Path) -> list[TensorRow]:
    """Nothing if a file is missing, cut off or a Git LFS pointer: the config then stands alone."""
    index = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return tensor_table(tensor for name in sorted(names) for tensor in _header(folder / Path(name).name))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _header(path: Path) -> list[tuple[str, Sequence[int], str]]:
    """A safetensors file starts with the length of a JSON header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return [(name, [int(size) for size in entry["shape"]], str(entry["dtype"])) for name, entry in header.items()]


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise HarnessError(
            f"{name} is no file or built-in shape, and a hub name needs huggingface_hub.",
            "Run `pip install huggingface_hub`, or give --model the path of the config.json.",
        ) from error
    try:
        return Path(hf_hub_download(name, _CONFIG))
    except Exception as error:  # the hub's errors share no base class across its releases
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise HarnessError(f"Cannot get the config of {name} from the hub: {reason}.", _remedy()) from error


def _download_quantization(name: str) -> None:
    """Into the config's folder. Most models have no such file."""
    from huggingface_hub import hf_hub_download

    for file in _QUANTIZATION_FILES:
        with contextlib.suppress(Exception):
            hf_hub_download(name, file)


def _hub_tensors(name: str) -> list[TensorRow]:
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(name).files_metadata.values()
    except Exception:  # offline, gated, or not in safetensors; the report says that only the config was read
        return []
    return tensor_table((key, tensor.shape, tensor.dtype) for file in files for key, tensor in file.tensors.items())
