"""One matrix for every family, through the stock `generate` and `forward`."""

import copy
import inspect
import threading

import numpy as np
import pytest
import torch
import transformers as tf

import salicache
from salicache import planning
from salicache.families import adapter_for
from tests.video import clips, models

pytestmark = [
    pytest.mark.parametrize("family", models.FAMILIES),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # the name that every supported release takes
]
GREEDY = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(autouse=True, scope="module")
def signals_measured_once():
    """The matrix plans a few clips hundreds of times, and their signals depend on nothing that it varies."""
    known, stock = {}, planning.measure

    def measure(pixels, geometry, names):
        key = pixels.shape, pixels.numpy().tobytes(), geometry, tuple(names)
        if key not in known:
            known[key] = stock(pixels, geometry, names)
        return copy.deepcopy(known[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "measure", measure)
        yield


def one(family, video=None, prompt="User: <video> what is this?"):
    return models.build(family)[0], models.inputs(family, [prompt], [clips.busy() if video is None else video])


def groups(family, frames):
    return salicache.model_geometry(models.build(family)[0]).groups(frames)


def original_positions(model, inputs):
    """As `generate` takes them: with M-RoPE, the columns and then three axes."""
    columns = torch.arange(inputs.input_ids.shape[1])[None]
    if "video_grid_thw" not in inputs:
        return columns
    return torch.cat([columns[None], model.model.get_rope_index(**inputs)[0]])


def cache_of(output):
    return output.cache if "cache" in output else output.past_key_values


def logits_of(output):
    return torch.stack(output.logits, 1)


def storage_bytes(cache):
    """From the storages, not from salicache's own count."""
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    tensors += [tensor for layer in cache.layers for block in getattr(layer, "blocks", ()) for tensor in block.tensors]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_keeping_everything_gives_the_stock_logits(family):
    model, inputs = one(family, clips.still())
    with salicache.pruning(model, keep=1):
        forward, generated = model(**inputs), model.generate(**inputs, **GREEDY)
    stock = model.generate(**inputs, **GREEDY)
    torch.testing.assert_close(forward.logits, model(**inputs).logits, **CLOSE)
    torch.testing.assert_close(logits_of(generated), logits_of(stock), **CLOSE)
    assert torch.equal(generated.sequences, stock.sequences)


def test_encoding_a_few_frames_at_a_time_changes_nothing(family, monkeypatch):
    model, inputs = one(family)
    with salicache.pruning(model, keep=0.99, skip_threshold=0, merge=False):
        whole = model(**inputs).logits
        monkeypatch.setattr("salicache.prompt._TOWER_FRAMES", 3)
        torch.testing.assert_close(model(**inputs).logits, whole, **CLOSE)


def test_the_cache_is_really_smaller(family):
    model, inputs = one(family)
    with salicache.pruning(model, keep=0.25) as session:
        output = model(**inputs, labels=inputs.input_ids)
    report, length = session.report, inputs.input_ids.shape[1]
    assert report.tokens_after == report.tokens_before // 4
    assert cache_of(output).layers[0].keys.shape[2] == length - report.tokens_before + report.tokens_after
    assert report.kv_bytes_after == storage_bytes(cache_of(output))
    assert report.kv_bytes_before == storage_bytes(cache_of(model(**inputs, use_cache=True))) // 2  # from float32
    assert output.logits.shape[1] == length
    assert output.loss.isfinite()


def test_dropping_tokens_equals_masking_them_in_the_stock_model(family):
    model, inputs = one(family)
    adapter = adapter_for(model)
    (clip,), _ = adapter.find(inputs.input_ids.numpy(), 0, inputs)
    with salicache.pruning(model, keep=0.3, merge=False) as session:
        pruned = model.generate(**inputs, **GREEDY)
    kept = salicache.select_tokens(
        adapter.encode(clip, range(groups(family, 8))), session.report.plans[0], merge=False
    ).indices
    assert torch.equal(session.report.kept[0], kept)
    mask = inputs.attention_mask.clone()
    mask[0, clip.columns.ravel()] = 0
    mask[0, clip.columns.ravel()[kept]] = 1
    positions = original_positions(model, inputs)
    masked = model.generate(**{**inputs, "attention_mask": mask}, position_ids=positions, **GREEDY)
    torch.testing.assert_close(logits_of(pruned), logits_of(masked), **CLOSE)
    assert torch.equal(pruned.sequences, masked.sequences)


def test_skipped_frames_cost_no_markers(family):
    model, inputs = one(family, np.concatenate([clips.still(12), clips.busy(2, seed=1)]))
    adapter = adapter_for(model)
    (clip,), _ = adapter.find(inputs.input_ids.numpy(), 0, inputs)
    with salicache.pruning(model, keep=0.25) as session:
        held = cache_of(model(**inputs)).get_seq_length()
    report, label = session.report, clip.columns[1, 0] - clip.columns[0, -1] - 1
    skipped = len(clip.columns) - len(report.plans[0].encoded_frames)
    assert skipped == groups(family, 12) - 1
    unpruned_text = inputs.input_ids.shape[1] - report.tokens_before
    assert unpruned_text - (held - report.tokens_after) == pytest.approx(skipped * label, abs=family == "qwen3_vl")


def test_repeated_frames_skip_the_vision_tower(family):
    model, inputs = one(family, clips.still())
    tower, seen = adapter_for(model).tower, []
    hook = tower.register_forward_hook(lambda module, args, output: seen.append(len(output.last_hidden_state)))
    model(**inputs)
    with salicache.pruning(model, keep=0.25) as session:
        model.generate(**inputs, max_new_tokens=2)
    hook.remove()
    assert seen == [seen[0], seen[0] // groups(family, 8)]
    assert session.report.tokens_after == session.report.tokens_before // groups(family, 8)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_of_a_batch_is_pruned_as_if_alone(family, side):
    model = models.build(family)[0]
    prompts, videos = ["<video> why?", "User: <video> what is this and why?"], [clips.busy(), clips.still(seed=1)]
    batch = models.inputs(family, prompts, videos, padding_side=side)
    with salicache.pruning(model, keep=0.25):
        together = logits_of(model.generate(**batch, **GREEDY)) if side == "left" else model(**batch).logits
        for row in range(2):
            inputs = models.inputs(family, [prompts[row]], [videos[row]])
            alone = logits_of(model.generate(**inputs, **GREEDY)) if side == "left" else model(**inputs).logits
            torch.testing.assert_close(together[row, alone.shape[1] - 3 : alone.shape[1]], alone[0, -3:], **CLOSE)


def test_several_videos_and_an_image(family):
    model, videos = models.build(family)[0], [clips.busy(4), clips.busy(4, seed=1, width=120, height=120)]
    inputs = models.inputs(family, ["User: <image> and <video> then <video> why?"], videos, [clips.texture(7, 90, 130)])
    with salicache.pruning(model, keep=1):
        whole = model(**inputs).logits
    torch.testing.assert_close(whole, model(**inputs).logits, **CLOSE)
    with salicache.pruning(model, keep=0.25) as session:
        cache = cache_of(model(**inputs))
    report = session.report
    assert [(len(p.quotas), p.tokens_after) for p in report.plans] == [
        (groups(family, 4), p.tokens_before // 4) for p in report.plans[:2]
    ]
    assert len(report.plans) == 2
    assert cache.get_seq_length() == inputs.input_ids.shape[1] - report.tokens_before + report.tokens_after


@pytest.mark.slow
@pytest.mark.parametrize("resend", [False, True])
def test_a_follow_up_equals_asking_the_whole_chat_again(family, resend):
    model = models.build(family)[0]
    inputs = models.inputs(family, ["<video> why?", "User: <video> what?"], [clips.busy(), clips.still()])
    media = {key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")}
    with salicache.pruning(model, keep=0.25):
        first = model.generate(**inputs, **GREEDY)
        ids = torch.cat([first.sequences, inputs.input_ids[:, -2:]], 1)
        chat = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        cached = model.generate(**chat, **(media if resend else {}), past_key_values=cache_of(first), **GREEDY)
        afresh = model.generate(**chat, **media, **GREEDY)
    torch.testing.assert_close(logits_of(cached), logits_of(afresh), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "tolerance"), [(None, 2e-4), (8, 0.15)])
def test_a_follow_up_may_bring_another_video(family, bits, tolerance):
    model, videos = models.build(family)[0], [clips.busy(4), clips.busy(4, seed=1, width=120, height=120)]
    chat = models.inputs(family, ["<video> why? then <video> what?"], videos)
    cache = tf.DynamicCache()
    with salicache.pruning(model, keep=0.5, bits=bits):
        model(**models.inputs(family, ["<video> why?"], videos[:1]), past_key_values=cache)
        cached = model.generate(**chat, past_key_values=cache, **{**GREEDY, "max_new_tokens": 2})
    with salicache.pruning(model, keep=0.5):
        afresh = model(**{**chat, "input_ids": cached.sequences[:, :-1], "attention_mask": None}).logits[:, -2:]
    torch.testing.assert_close(logits_of(cached), afresh, atol=tolerance, rtol=0)


def test_forward_continues_from_its_cache(family):
    model, inputs = one(family)
    head = {**inputs, "input_ids": inputs.input_ids[:, :-3], "attention_mask": inputs.attention_mask[:, :-3]}
    with salicache.pruning(model, keep=0.25):
        cache = cache_of(model(**head))
        tail = model(input_ids=inputs.input_ids[:, -3:], past_key_values=copy.deepcopy(cache)).logits
        torch.testing.assert_close(tail, model(**inputs).logits[:, -3:], **CLOSE)
    with pytest.raises(salicache.InputError, match=r"inside salicache\.pruning"):
        model(input_ids=inputs.input_ids[:, -3:], past_key_values=cache)
    with pytest.raises(salicache.InputError, match="cropped"):
        cache.crop(-20)


def test_forward_continues_from_a_packed_cache_with_gradients_on(family):
    frozen, inputs = one(family)
    logits = []
    for model in (frozen, copy.deepcopy(frozen).requires_grad_(True)):  # as `from_pretrained` leaves it
        with salicache.pruning(model, preset="near-lossless"):
            cache = cache_of(model(**inputs, use_cache=True))
            logits.append(model(input_ids=inputs["input_ids"][:, -2:], past_key_values=cache).logits)
    torch.testing.assert_close(*logits, atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_beams_and_no_cache(family):
    model, inputs = one(family, clips.still())  # stock transformers 5.16 shuffles LLaVA 1.6's frames among the beams
    beams = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2}
    stock = model.generate(**inputs, **beams)
    with salicache.pruning(model, keep=1):
        assert torch.equal(model.generate(**inputs, **beams), stock)
    with salicache.pruning(model, keep=1, bits=16):  # rounding may reorder the runners-up
        assert torch.equal(model.generate(**inputs, **beams)[0], stock[0])
    with salicache.pruning(model, keep=0.25):
        cached, uncached = (model.generate(**inputs, **GREEDY, use_cache=use) for use in (True, False))
    torch.testing.assert_close(logits_of(cached), logits_of(uncached), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("preset", list(salicache.PRESETS))
@pytest.mark.parametrize("rows", [1, 2])
def test_a_budget_holds_to_the_end_of_the_answer_and_its_least_works(family, preset, rows):
    model = models.build(family, torch.bfloat16)[0]
    prompts, videos = ["<video> why?", "User: what is this <video> and why?"], [clips.busy(), clips.pan()]
    inputs = models.inputs(family, prompts[:rows], videos[:rows])

    def final_bytes(budget):
        with salicache.pruning(model, preset=preset, kv_budget=budget):
            return storage_bytes(cache_of(model.generate(**inputs, **GREEDY)))

    with pytest.raises(salicache.BudgetError, match="the least that works") as refusal:
        final_bytes(100)
    least, most = refusal.value.least, final_bytes(None)
    with pytest.raises(salicache.BudgetError):
        final_bytes(least - 1)
    last_token = rows * salicache.model_geometry(model).kv_bytes_per_token  # generated, but never fed back
    assert final_bytes(least) == least - last_token
    assert least - last_token < final_bytes((least + most) // 2) <= (least + most) // 2


def test_a_token_budget_covers_follow_ups(family):
    model, inputs = one(family)
    budget = inputs.input_ids.shape[1] - 60
    with salicache.pruning(model, token_budget=budget, reserve_tokens=3):
        output = model.generate(**inputs, **GREEDY)
        cache = cache_of(output)
        assert cache.get_seq_length() == budget - 4
        model(input_ids=output.sequences[:, -4:], past_key_values=cache)
        with pytest.raises(salicache.BudgetError, match="the cache so far"):
            model(input_ids=output.sequences[:, -1:], past_key_values=cache)
    assert cache.get_seq_length() == budget


@pytest.mark.slow
def test_more_bits_come_closer_to_the_unpacked_cache(family):
    model = models.build(family)[0]
    inputs = models.inputs(family, ["<video> why?", "User: <video> what is this?"], [clips.busy(), clips.still()])
    logits, sizes = {}, {}
    for bits in (None, 16, 8, 6, 4):
        with salicache.pruning(model, keep=0.5, bits=bits) as session:
            logits[bits] = model.generate(**inputs, **GREEDY).logits[1]
        sizes[bits] = session.report.kv_bytes_after
    errors = [float((logits[bits] - logits[None]).abs().mean()) for bits in (16, 8, 6, 4)]
    assert errors[0] < errors[1] < errors[3] and errors[2] < errors[3] and errors[1] < 0.03
    assert sizes[None] == 2 * sizes[16] > 2 * sizes[8] > 2 * sizes[6] > 2 * sizes[4]


def test_attention_sees_no_gaps_in_positions_and_no_mask(family):
    """FlashAttention takes no additive mask, and reads a gap in position_ids as the start of another sequence."""
    model, inputs = one(family)
    calls = []
    hook = (
        adapter_for(model)
        .language_model.layers[0]
        .self_attn.register_forward_pre_hook(lambda module, args, kwargs: calls.append(kwargs), with_kwargs=True)
    )
    with salicache.pruning(model, preset="compact"):
        model.generate(**inputs, max_new_tokens=2)
    hook.remove()
    assert len(calls) == 2
    assert all(call["attention_mask"] is None for call in calls)
    assert all(call["position_ids"] is None or (call["position_ids"].diff() == 1).all() for call in calls)


def test_eager_attention_agrees_with_sdpa(family):
    model = models.build(family)[0]
    inputs = models.inputs(family, ["<video> why?", "User: <video> what?"], [clips.busy(), clips.still()])
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    with salicache.pruning(model, keep=0.25), salicache.pruning(eager, keep=0.25):
        outputs = [logits_of(each.generate(**inputs, **GREEDY)) for each in (model, eager)]
    torch.testing.assert_close(*outputs, **CLOSE)


def test_generate_in_another_thread_is_pruned(family):
    model, inputs = one(family)
    with salicache.pruning(model, keep=0.25) as session:
        thread = threading.Thread(target=model.generate, kwargs={**inputs, "max_new_tokens": 2})
        thread.start()
        thread.join()
    assert session.report.tokens_after < session.report.tokens_before


def test_the_hook_comes_off_after_an_error(family):
    model, inputs = one(family)
    stock, attributes = model(**inputs).logits, set(vars(model)) | set(vars(model.model))
    with pytest.raises(salicache.InputError, match="cache_implementation"), salicache.pruning(model, keep=0.25):
        with pytest.raises(salicache.InputError, match="already inside"), salicache.pruning(model):
            pass
        model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
    assert set(vars(model)) | set(vars(model.model)) == attributes
    assert torch.equal(model(**inputs).logits, stock)


def test_a_prompt_without_video_is_left_alone(family):
    model, ids = models.build(family)[0], torch.tensor([[25, 26, 27, 28]])
    with salicache.pruning(model, preset="compact") as session:
        inside = model.generate(ids, **GREEDY)
    assert torch.equal(logits_of(inside), logits_of(model.generate(ids, **GREEDY)))
    assert session.report is None


def test_embeddings_beside_a_video_are_refused_not_left_unpruned(family):
    model, inputs = one(family)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
    with salicache.pruning(model), pytest.raises(salicache.InputError, match="inputs_embeds"):
        model.generate(inputs_embeds=embeddings, **inputs, max_new_tokens=2)


def test_the_inner_model_takes_positional_arguments_and_returns_tuples(family):
    model, inputs = one(family)
    first, second = list(inspect.signature(model.model.forward).parameters)[:2]
    with salicache.pruning(model) as session:
        by_name = model.model(**inputs).last_hidden_state
        output = model.model(inputs.pop(first), inputs.pop(second, None), **inputs, return_dict=False)
    assert isinstance(session, salicache.Session)
    assert isinstance(output, tuple)
    assert torch.equal(output[0], by_name)
