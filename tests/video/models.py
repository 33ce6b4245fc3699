"""Every family, tiny and with random weights, each with its stock processor."""

import functools
import re

import numpy as np
import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers.video_utils import VideoMetadata

FAMILIES = ["llava_next", "llava_next_video", "llava_onevision", "qwen2_5_vl", "qwen3_vl", "smolvlm"]
SIZE = 64
TILINGS = [[64, 128], [128, 64], [128, 128]]
TEMPLATE = (
    "{% for message in messages %}User: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}{% endfor %} Assistant:"
)
_SPECIAL = ["<pad>", "<unk>", "<image>", "<video>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>"]
_WORDS = [*"0123456789:.?\n", "User", "Assistant", "Frame", "from", "what", "is", "this", "and", "then", "why"]
_VOCABULARY = {token: index for index, token in enumerate(_SPECIAL + _WORDS)}


def _tokenizer(names=None):
    names = names or {}
    backend = Tokenizer(models.WordLevel({names.get(word, word): at for word, at in _VOCABULARY.items()}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|\S|\n"), "removed", invert=True)
    backend.add_special_tokens([names.get(word, word) for word in _SPECIAL])
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", padding_side="left")


def config(family):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**shape, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(_VOCABULARY), "pad_token_id": 0}
    text |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 8192}
    vision = {**shape, "image_size": SIZE, "patch_size": 8}
    llava = {"image_token_index": 2, "image_grid_pinpoints": TILINGS, "initializer_range": 0.2}
    if family.startswith("qwen"):
        return _qwen_config(family, text)
    if family == "smolvlm":
        return tf.SmolVLMConfig(
            text_config=tf.LlamaConfig(**text), vision_config=vision, image_token_id=2, pad_token_id=0, scale_factor=2
        )
    if family == "llava_onevision":
        vision = tf.SiglipVisionConfig(**vision, vision_use_head=False)
        return tf.LlavaOnevisionConfig(
            text_config=tf.Qwen2Config(**text), vision_config=vision, video_token_index=3, **llava
        )
    llava["vision_config"] = tf.CLIPVisionConfig(**vision)
    if family == "llava_next":
        return tf.LlavaNextConfig(text_config=tf.MistralConfig(**text, sliding_window=None), **llava)
    return tf.LlavaNextVideoConfig(text_config=tf.LlamaConfig(**text), video_token_index=3, **llava)


def _qwen_config(family, text):
    text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 16, "initializer_range": 0.2}
    tokens = {"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 10, "vision_end_token_id": 11}
    if family == "qwen3_vl":
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        return tf.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
    vision |= {"fullatt_block_indexes": [1], "window_size": 64, "tokens_per_second": 2}
    return tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens)


def _qwen_processor(family):
    """With the released limits on pixels."""
    tokenizer = _tokenizer({"<image>": "<|image_pad|>", "<video>": "<|video_pad|>"})
    template = TEMPLATE.replace("'<' + part.type + '>'", "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>'")
    common = {
        "tokenizer": tokenizer,
        "chat_template": template,
        "image_processor": tf.Qwen2VLImageProcessor(patch_size=16),
    }
    if family == "qwen3_vl":
        common["image_processor"] = tf.Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        videos = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
        return tf.Qwen3VLProcessor(video_processor=videos, **common)
    videos = tf.Qwen2VLVideoProcessor(patch_size=16, size={"shortest_edge": 3136, "longest_edge": 12845056})
    return tf.Qwen2_5_VLProcessor(video_processor=videos, **common)


def _processor(family):
    if family.startswith("qwen"):
        return _qwen_processor(family)
    common = {"tokenizer": _tokenizer(), "chat_template": TEMPLATE}
    if family == "smolvlm":
        sizes = {"size": {"longest_edge": 2 * SIZE}, "max_image_size": {"longest_edge": SIZE}}
        images, videos = tf.SmolVLMImageProcessor(**sizes), tf.SmolVLMVideoProcessor(**sizes)
        return tf.SmolVLMProcessor(image_processor=images, video_processor=videos, image_seq_len=16, **common)
    square = {"height": SIZE, "width": SIZE}
    if family == "llava_onevision":
        half = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": square}
        return tf.LlavaOnevisionProcessor(
            image_processor=tf.LlavaOnevisionImageProcessor(**half, image_grid_pinpoints=TILINGS),
            video_processor=tf.LlavaOnevisionVideoProcessor(**half),
            num_image_tokens=64,
            vision_feature_select_strategy="full",
            **common,
        )
    sizes = {"size": {"shortest_edge": SIZE}, "crop_size": square}
    common |= {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    common["image_processor"] = tf.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=TILINGS)
    if family == "llava_next":
        return tf.LlavaNextProcessor(**common)
    return tf.LlavaNextVideoProcessor(video_processor=tf.LlavaNextVideoVideoProcessor(**sizes), **common)


@functools.cache
def build(family, dtype=torch.float32):
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config(family)).to(dtype).eval().requires_grad_(False)
    model.generation_config.pad_token_id = 0
    model.generation_config.suppress_tokens = list(range(len(_SPECIAL)))
    return model, _processor(family)


def inputs(family, prompts, videos, images=(), **options):
    """`prompts` hold <video> and <image>; the videos and images are in the order of their appearance."""
    processor = build(family)[1]
    options |= {"padding": True, "return_tensors": "pt"}
    if family.startswith("qwen"):
        prompts = [re.sub("<(image|video)>", r"<|vision_start|><|\1_pad|><|vision_end|>", prompt) for prompt in prompts]
    if family == "llava_next":
        return _frames_as_images(processor, prompts, list(videos), list(images), options)
    if videos:
        metadata = [VideoMetadata(len(v), fps=1, duration=len(v), frames_indices=list(range(len(v)))) for v in videos]
        rest = iter(videos)
        by_prompt = [[next(rest) for _ in range(len(re.findall(r"<\|?video", prompt)))] for prompt in prompts]
        options |= {"videos": by_prompt, "video_metadata": metadata, "do_sample_frames": False}
    if images and videos and family == "smolvlm":
        return _smolvlm_mixed(processor, prompts, images, options)
    return processor(text=prompts, images=list(images) or None, **options)


def _frames_as_images(processor, prompts, videos, images, options):
    texts, pictures = [], []
    for prompt in prompts:
        words = []
        for word in prompt.split(" "):
            frames = videos.pop(0) if word == "<video>" else [images.pop(0)] if word == "<image>" else []
            words.append("<image>" * len(frames) or word)
            pictures.extend(np.asarray(frame) for frame in frames)
        texts.append(" ".join(words))
    return processor(text=texts, images=pictures or None, **options)


def _smolvlm_mixed(processor, prompts, images, options):
    """Its processor has one key for both kinds, so an image and then a video are processed apart and joined."""
    before, after = prompts[0].split("<image>")
    first = processor(text=[before + "<image>"], images=[list(images)], return_tensors="pt")
    second = processor(text=[after], **options)
    second = {key: value.flatten(0, 1)[None] for key, value in second.items()}
    return tf.BatchFeature({key: torch.cat([first[key], second[key]], 1) for key in first})
