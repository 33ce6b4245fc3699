"""Model folders with no weights, for vLLM's `--load-format dummy`."""

import tempfile
from pathlib import Path

import transformers as tf

from sweetspot.measuring.engines.vocabulary import covering_tokenizer

PLUGIN = {"architectures": ["SaliCacheLlavaOnevision"], "salicache": {"keep": 0.25}}
_QWEN2 = {"max_position_embeddings": 32768, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
# hidden size, intermediate size, layers, heads, and for the language model its KV heads
SHAPES = {
    "onevision-7b": {"text": (3584, 18944, 28, 28, 4), "vision": (1152, 4304, 26, 16), "vocabulary": 152128},
    "tiny": {"text": (64, 128, 2, 2, 1), "vision": (32, 32, 1, 1), "vocabulary": None},
}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }} {% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<' + part['type'] + '>\n' }}{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_model(folder: Path, shape: str, tokenizer_name: str) -> None:
    """LLaVA-OneVision's config and processor, with any tokenizer."""
    sizes = SHAPES[shape]
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    tokenizer.chat_template = None
    text = dict(zip(_NAMES, sizes["text"], strict=True), vocab_size=sizes["vocabulary"] or len(tokenizer), **_QWEN2)
    vision = dict(zip(_NAMES, sizes["vision"], strict=False), image_size=384, patch_size=14, vision_use_head=False)
    config = tf.LlavaOnevisionConfig(
        text_config=tf.Qwen2Config(**text, architectures=["Qwen2ForCausalLM"]),
        vision_config=tf.SiglipVisionConfig(**vision),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        architectures=["LlavaOnevisionForConditionalGeneration"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 384, "width": 384}}
    tf.LlavaOnevisionProcessor(
        image_processor=tf.LlavaOnevisionImageProcessor(**pixels),
        video_processor=tf.LlavaOnevisionVideoProcessor(**pixels),
        tokenizer=tokenizer,
        num_image_tokens=729,
        vision_feature_select_strategy="full",
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        filled = covering_tokenizer(str(folder), folder / "config.json", Path(scratch, "tokenizer"))
        (folder / "tokenizer.json").write_bytes(Path(filled, "tokenizer.json").read_bytes())
