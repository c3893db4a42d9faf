"""The commands that serve the models in models/, with random weights, and the tiny one on a CPU."""

import shutil
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
_VOCABULARIES = {"llama3-3b": "llama3-8b", "qwen3-moe-12-layers": "qwen2-1.5b"}  # shapes that have them
# With the cache's size given too, no server measures the free memory while another takes it.
_GPU_FLAGS = "--max-model-len 8192 --gpu-memory-utilization 0.05"
_CPU_FLAGS = "--max-model-len 256 --dtype float32 --enforce-eager --kv-cache-memory-bytes 50000000"


def model_folder(home: Path, name: str) -> Path:
    if not (home / name).exists():
        (home / name).mkdir()
        shutil.copy(SCRIPTS / f"gpu/models/{name}.json", home / name / "config.json")
    return home / name


def serve_command(home: Path, name: str, flags: str) -> tuple[str, ...]:
    """The model, which may also be one of our shapes, gets a folder under `home`."""
    words = home / _VOCABULARIES.get(name, name)
    if not words.exists():
        subprocess.run([sys.executable, SCRIPTS / "serve_model.py", words, words.name], check=True)
    model = model_folder(home, name)
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--tokenizer", str(words)]
    flags += f" --load-format dummy --host 127.0.0.1 --port {{port}} {_CPU_FLAGS if name == 'tiny' else _GPU_FLAGS}"
    return (*serve, *flags.split())
