"""What a model name means: a built-in shape with random weights, a local folder, or a name on the hub."""

from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.roofline.shapes import PREFIX, shape_names, shape_path


@dataclass(frozen=True)
class ModelSource:
    name: str
    shape: Path | None  # a built-in config.json; the weights are random, and there is no tokenizer


def resolve_model(name: str, *, on_gpu: bool) -> ModelSource:
    if name == "auto":
        name = "qwen2-1.5b" if on_gpu else "tiny"
    if shape := shape_path(name):
        return ModelSource(PREFIX + shape.stem, shape)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return ModelSource(str(folder), None)
    if folder.is_absolute() or name.startswith((".", PREFIX)) or name.count("/") > 1:
        raise UsageError(
            f"The model {name} is neither a folder nor a built-in shape.",
            f"Give a folder, a hub name, or a built-in shape: {', '.join(shape_names())}.",
        )
    return ModelSource(name, None)
