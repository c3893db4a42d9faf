"""What a server knows of its models."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.manifest import ModelInfo
from harness.engines.ollama.client import Client

# GGUF's names for the keys of a transformers config.
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings",
}
_PLAIN_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # those keys describe these fully, unless they have experts
_FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


@dataclass(frozen=True)
class ServedModel:
    info: ModelInfo
    context_tokens: int | None  # the server silently lowers a larger num_ctx to this
    folder: Path | None  # the server's OLLAMA_MODELS
    in_cloud: bool  # the server only passes requests on

    @property
    def name(self) -> str:
        return self.info["name"]


def model_names(client: Client) -> list[str]:
    return sorted(_by_name(client.ask("/api/tags", optional=True)))


def find_model(client: Client, name: str) -> ServedModel:
    """`auto` is the server's only model."""
    listing = client.ask("/api/tags", optional=True)
    listed = _by_name(listing)
    have = f"It has {', '.join(sorted(listed))}." if listed else "It has no models."
    if name == "auto":
        if len(listed) != 1:
            raise HarnessError(
                f"No model was chosen for the Ollama server at {client.address.url}. {have}",
                "Name one with --model." if listed else "Fetch one with `ollama pull`, and name it with --model.",
            )
        (name,) = listed
    entry = _entry(listed, name)
    shown = client.ask("/api/show", {"model": name}, optional=True)
    if listing and entry is None and not shown:
        raise HarnessError(
            f"The Ollama server at {client.address.url} has no model {name}. {have}",
            f"Choose one with --model, or run `ollama pull {name}`.",
        )
    return _describe(name, entry or {}, shown)


def loaded_entry(client: Client, name: str) -> dict[str, Any] | None:
    """The model's row of `ollama ps`, if it is in memory."""
    return _entry(_by_name(client.ask("/api/ps", optional=True)), name)


def whole_number(fields: dict[str, Any], key: str) -> int | None:
    value = fields.get(key)
    return value if isinstance(value, int) else None


def _by_name(listing: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {str(entry.get("name") or entry.get("model")): entry for entry in _objects(listing.get("models"))}


def _entry(listed: dict[str, dict[str, Any]], name: str) -> dict[str, Any] | None:
    spellings = (name.lower(), f"{name.lower()}:latest")
    return next((entry for key, entry in listed.items() if key.lower() in spellings), None)


def _describe(name: str, entry: dict[str, Any], shown: dict[str, Any]) -> ServedModel:
    facts = _object(shown.get("model_info"))
    architecture = str(facts.get("general.architecture"))
    shape = {key.removeprefix(f"{architecture}."): value for key, value in facts.items()}
    level = str(_object(shown.get("details")).get("quantization_level") or "")
    blob = re.search(r"^FROM (.+)[/\\]blobs[/\\]sha256", str(shown.get("modelfile")), re.MULTILINE)
    info = ModelInfo(
        name=name,
        revision=str(entry.get("digest") or "") or None,
        random_weights=False,
        dtype=_FLOAT_TYPES.get(level),
        quantization=level if level and level not in _FLOAT_TYPES else None,
        parameters=whole_number(facts, "general.parameter_count"),
        weight_bytes=whole_number(entry, "size"),
        config=_config(architecture, shape, _objects(shown.get("tensors"))),
    )
    in_cloud = bool(entry.get("remote_host") or shown.get("remote_host"))
    return ServedModel(info, whole_number(shape, "context_length"), Path(blob[1]) if blob else None, in_cloud)


def _config(architecture: str, shape: dict[str, Any], tensors: list[dict[str, Any]]) -> dict[str, Any] | None:
    sizes = {str(tensor.get("name")): tensor.get("shape") for tensor in tensors}
    embedding = sizes.get("token_embd.weight")
    plain = architecture in _PLAIN_ARCHITECTURES and not shape.get("expert_count")
    if not (plain and isinstance(embedding, list) and embedding):
        return None
    return {
        "model_type": architecture,
        **{ours: shape[theirs] for theirs, ours in _CONFIG_KEYS.items() if theirs in shape},
        "vocab_size": embedding[-1],
        "tie_word_embeddings": "output.weight" not in sizes,
    }


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
