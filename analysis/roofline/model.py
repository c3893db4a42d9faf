"""The model that ran, or the one that `--model` names, as far as its work can be counted."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.config import Config
from harness.analysis.roofline.layout import Layout, UnknownArchitecture
from harness.analysis.roofline.precision import Stated, with_precision
from harness.analysis.roofline.shapes import PREFIX, shape_names, shape_path
from harness.analysis.runfolder.manifest import ModelInfo
from harness.analysis.schema.options import DiagnosisOptions

_MAX_BYTES = 16 * 2**20  # a file of weights given by mistake is not read
_SIZE_TOLERANCE = 0.1


@dataclass(frozen=True)
class ModelSpec:
    name: str
    layout: Layout
    family: str  # the config's model_type
    checked: bool  # tests compare this family's count with its real class

    @property
    def precision(self) -> Any:
        return SimpleNamespace(expert_bits=self.layout.weight_bits)


def read_model(loaded: ModelInfo | None, cache_dtype: str | None, options: DiagnosisOptions) -> ModelSpec | None:
    """None if there is no config. Raises UnknownArchitecture if the formulas do not fit it."""
    if options.model is not None:
        name, whole = options.model, read_config(options.model)
    elif loaded and loaded["config"]:
        name, whole = loaded["name"], loaded["config"]
    else:
        return None
    config = Config.of_text_model(whole)
    stated = Stated(loaded and loaded["dtype"], loaded and loaded["quantization"], cache_dtype, options.weight_bits)
    layout = with_precision(read_layout(config), config, stated)
    # Packed weights and vision towers make the loaded count differ for good reason.
    plain = config.given is whole and layout.weight_bits >= 16 and options.model is None
    real = loaded["parameters"] if loaded else None
    if plain and real and abs(layout.parameters / real - 1) > _SIZE_TOLERANCE:
        raise UnknownArchitecture(f"the formulas give {layout.parameters:,} parameters, and it has {real:,}")
    return ModelSpec(name, layout, config.family, config.checked)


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
