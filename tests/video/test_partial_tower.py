import numpy as np
import pytest
import torch

import salicache
from salicache.families import adapter_for
from tests.video import clips, models

FAMILIES = ["llava_onevision", "smolvlm"]


def both(family, video):
    """The features of a whole tower and of a partial one, and the patches that the second put through a layer."""
    model, inputs = models.build(family)[0], models.inputs(family, ["<video>"], [video])
    adapter, rows = adapter_for(model), []
    (clip,), _ = adapter.find(inputs.input_ids.numpy(), 0, inputs)
    plan, frames = salicache.plan_video(clip.pixels, model, partial_tower=True), range(len(video))
    whole = adapter.encode(clip, frames)
    with adapter.tower.encoder.layers[0].mlp.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        return whole, adapter.encode_changes(clip, frames, plan.thumbnails), rows[0]


def passer_by(frames):
    video = clips.still(frames)
    for step, frame in enumerate(video):
        frame[50:60, 10 + 12 * step : 20 + 12 * step] = 255
    return video


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("video", [clips.busy(5), clips.pan(5), clips.still(5)], ids=["cuts", "pan", "still"])
def test_it_is_exact_where_all_or_nothing_changes(family, video):
    whole, partial, rows = both(family, video)
    torch.testing.assert_close(partial, whole, atol=2e-4, rtol=2e-4)
    assert rows == 5 * 64 if (video[0] != video[1]).any() else rows < 2 * 64 + 3 * 9


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fixed_camera_takes_less_work_and_still_shows_what_moved(family):
    whole, partial, rows = both(family, np.concatenate([passer_by(10), clips.busy(1, seed=1)]))
    assert rows < 0.62 * 11 * 64
    torch.testing.assert_close(partial[[0, 4, 8, 10]], whole[[0, 4, 8, 10]], atol=2e-4, rtol=2e-4)
    assert (partial[1:8] - whole[1:8]).norm() < 0.5 * (whole[:1] - whole[1:8]).norm()


def test_it_is_an_option_of_pruning_that_other_families_refuse():
    model, inputs = models.build("smolvlm")[0], models.inputs("smolvlm", ["<video> why?"], [passer_by(6)])
    logits = []
    for partial_tower in (False, True):
        with salicache.pruning(model, keep=1, partial_tower=partial_tower):
            logits.append(model(**inputs).logits[0, -1])
    assert 0 < (logits[0] - logits[1]).abs().max() < 0.1 * logits[0].abs().max()
    with pytest.raises(salicache.InputError, match="leave it off"):
        salicache.pruning(models.build("qwen3_vl")[0], partial_tower=True).__enter__()
    with pytest.raises(salicache.InputError, match="leave it off"):
        salicache.Stream(*models.build("qwen3_vl"), token_budget=500, partial_tower=True)
