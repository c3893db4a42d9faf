#!/usr/bin/env python3
"""Makes a model folder that vLLM or SGLang serves with `--load-format dummy` and with no network.

Usage: serve_model.py DIR [SHAPE]    with a shape from `harness profile --list`; qwen2-1.5b by default

A server needs a tokenizer even with random weights. This one has a word for each token: w0, w1 and so on.
"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from harness.analysis.roofline.shapes import shape_path


def make_model(folder: Path, shape: str = "qwen2-1.5b") -> None:
    path = shape_path(shape)
    if path is None:
        sys.exit(f"There is no shape {shape}. `harness profile --list` names them.")
    # Typed as Llama, because Qwen2's own tokenizer class would replace ours.
    config = json.loads(path.read_bytes()) | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    words.save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": f"w{config['eos_token_id']}"}
    tokenizer["model_max_length"] = config["max_position_embeddings"]  # the default, 1e30, breaks SGLang's /tokenize
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    make_model(Path(sys.argv[1]), *sys.argv[2:])
