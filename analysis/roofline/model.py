"""The model that ran, or the one that `--model` names, as far as its work can be counted."""

from dataclasses import dataclass, replace
from typing import Literal

from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.checkpoint import Checkpoint, read_checkpoint
from harness.analysis.roofline.config import Config
from harness.analysis.roofline.draft import Target, read_draft
from harness.analysis.roofline.layout import Layout, UnknownArchitecture
from harness.analysis.roofline.precision import StatedPrecision, with_precision
from harness.analysis.roofline.tensors import with_tensors
from harness.analysis.runfolder.manifest import ModelInfo, SpeculationInfo
from harness.analysis.schema.options import DiagnosisOptions

_SIZE_TOLERANCE = 0.1
_Basis = Literal["loaded", "checkpoint", "config"]


@dataclass(frozen=True)
class ModelSpec:
    name: str
    layout: Layout
    family: str  # the config's model_type
    checked: bool  # tests compare this family's count with its real class
    basis: _Basis  # whose tensors were counted, if any


def read_model(
    loaded: ModelInfo | None,
    cache_dtype: str | None,
    options: DiagnosisOptions,
    speculation: SpeculationInfo | None = None,
    cached_layers: int | None = None,
) -> ModelSpec | None:
    """None if there is no config. Raises UnknownArchitecture if the formulas do not fit it.

    `cached_layers` is the engine's count of layers with a cache, which includes a draft's.
    """
    stated = StatedPrecision(cache_dtype=cache_dtype, weight_bits=options.weight_bits)
    if loaded:
        stated = replace(stated, dtype=loaded["dtype"], quantization=loaded["quantization"])
    if options.model is not None:
        name, source = options.model, read_checkpoint(options.model)
        quantized_at_load = stated.quantization and not source.config.get("quantization_config")
        source = replace(source, tensors=[]) if quantized_at_load else source
    elif loaded and loaded["config"]:
        name, source = loaded["name"], Checkpoint(loaded["config"], loaded.get("tensors") or [])
    else:
        return None
    config = Config.of_text_model(source.config)
    shapes = read_layout(config)
    basis: _Basis = "loaded" if options.model is None else "checkpoint"
    layout = None if options.weight_bits else _by_tensors(shapes, config, stated, source)
    if not layout:
        layout, basis = with_precision(shapes, config, stated), "config"
        # Packed weights and vision towers make the loaded count differ for good reason.
        if loaded and config.given is source.config and layout.weight_bits >= 16 and options.model is None:
            _check_size(layout, loaded["parameters"])
    if speculation:
        layout = replace(layout, draft=read_draft(speculation, Target(layout, config, stated, cached_layers)))
    return ModelSpec(name, layout, config.family, config.checked, basis)


def _check_size(layout: Layout, real: int | None) -> None:
    if real and abs(layout.parameters / real - 1) > _SIZE_TOLERANCE:
        raise UnknownArchitecture(f"the formulas give {layout.parameters:,} parameters, and it has {real:,}")


def _by_tensors(shapes: Layout, config: Config, stated: StatedPrecision, source: Checkpoint) -> Layout | None:
    if not source.tensors:
        return None
    try:
        layout = with_precision(shapes, config, stated)
    except UnknownArchitecture:  # a method of quantization that we do not know: the tensors may tell its width
        wide = Config({**config.given, "quantization_config": None})
        measured = with_tensors(with_precision(shapes, wide, replace(stated, quantization=None)), source.tensors)
        return measured if measured and measured.weight_bits < 16 else None
    return with_tensors(layout, source.tensors)
