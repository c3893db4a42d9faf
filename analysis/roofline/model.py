"""The model that ran, or the one that `--model` names, as far as its work can be counted."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base import numbers
from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.roofline.architecture import Architecture, UnknownArchitecture, read_architecture, text_config
from harness.analysis.roofline.precision import Precision, read_precision
from harness.analysis.roofline.shapes import PREFIX, shape_names, shape_path
from harness.analysis.runfolder.manifest import ModelInfo
from harness.analysis.schema.options import DiagnosisOptions

_MAX_BYTES = 16 * 2**20  # a file of weights given by mistake is not read
_SIZE_TOLERANCE = 0.1


@dataclass(frozen=True)
class ModelSpec:
    name: str
    architecture: Architecture
    precision: Precision

    def assumptions(self) -> list[str]:
        shape, precision = self.architecture, self.precision
        cache_bytes = shape.layers * shape.cache_values * precision.cache_bits / 8
        stated = [
            f"{self.name} is taken as a decoder-only transformer of {shape.layers} layers and "
            f"{shape.parameters / 1e6:,.1f} million parameters, with {precision.expert_bits:g}-bit weights, a "
            f"{precision.head_bits:g}-bit LM head and {numbers.size(cache_bytes).text} of KV cache per token.",
            "FLOPs are 2 per weight and token, plus causal attention, with the LM head on each request's last token "
            "only.",
            "Bytes are the least that a step must move: the weights and the KV cache once, and the inputs and outputs "
            "of the matrix products. Unfused kernels and copies move more.",
        ]
        if experts := shape.experts:
            stated.append(
                f"Each token goes to {experts.per_token} of {experts.count} experts, chosen evenly at random."
            )
        if shape.windowed_layers:
            stated.append(f"{shape.windowed_layers} layers attend to the last {shape.window_tokens:,} tokens only.")
        return stated


def read_model(loaded: ModelInfo | None, cache_dtype: str | None, options: DiagnosisOptions) -> ModelSpec | None:
    """None if there is no config. Raises UnknownArchitecture if the formulas do not fit it."""
    if options.model is not None:
        name, config = options.model, read_config(options.model)
    elif loaded and loaded["config"]:
        name, config = loaded["name"], loaded["config"]
    else:
        return None
    architecture = read_architecture(config)
    precision = read_precision(
        text_config(config),
        dtype=loaded["dtype"] if loaded else None,
        quantization=loaded["quantization"] if loaded else None,
        cache_dtype=cache_dtype,
        weight_bits=options.weight_bits,
    )
    # Packed weights and vision towers make the loaded count differ for good reason.
    plain = text_config(config) is config and precision.expert_bits >= 16 and options.model is None
    real = loaded["parameters"] if loaded else None
    if plain and real and abs(architecture.parameters / real - 1) > _SIZE_TOLERANCE:
        raise UnknownArchitecture(f"the formulas give {architecture.parameters:,} parameters, and it has {real:,}")
    return ModelSpec(name, architecture, precision)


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
