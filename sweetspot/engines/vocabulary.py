"""A tokenizer that has a word for every token of a model with random weights.

Such a model writes ids that a borrowed tokenizer lacks. Until a token gives some text, vLLM 0.26 decodes the whole
prompt again at each step, and the GPU waits: 64 tokens after 12,000 take `DecodeStream` 128 ms instead of 5.
"""

import json
import shutil
from pathlib import Path

from sweetspot.files import read_json
from sweetspot.model_files import model_file

_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def covering_tokenizer(tokenizer: str, config_path: Path, folder: Path) -> str:
    """`tokenizer` as it was given, or else `folder`, which then holds a copy with filler words."""
    config = read_json(config_path)
    size = config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")
    if not isinstance(size, int) or not (source := model_file(tokenizer, "tokenizer.json")):
        return tokenizer
    spec = read_json(source)
    words = (spec.get("model") or {}).get("vocab")
    if not isinstance(words, dict):
        return tokenizer
    # Outside the vocabulary, added tokens would be numbered anew after the fillers.
    words |= {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}
    missing = range(max(words.values()) + 1, size)
    if not missing:
        return tokenizer
    words |= {f"filler{index}": index for index in missing}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    for name in _COMPANIONS:
        if companion := model_file(tokenizer, name):
            shutil.copyfile(companion, folder / name)
    return str(folder)
