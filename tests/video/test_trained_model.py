"""SmolVLM2-256M with its real weights and processor."""

import cv2
import numpy as np
import pytest

import salicache
from salicache.cli.common import DEFAULT_MODEL
from salicache.evaluation.agreement import AgreementEval
from salicache.evaluation.methods import UNPRUNED, methods
from salicache.loading import load_model

pytestmark = pytest.mark.slow
QUESTION = "What color is the ball? Answer with one word."


@pytest.fixture(scope="module")
def loaded():
    return load_model(DEFAULT_MODEL)


def ball_at(frame, frames):
    video = np.full((frames, 256, 256, 3), 128, np.uint8)
    cv2.circle(video[frame], (150, 110), 50, (25, 190, 40), -1)
    return video


def test_a_brief_event_survives_the_compact_preset(loaded):
    model, processor = loaded
    inputs = salicache.prepare_inputs(model, processor, salicache.read_video(ball_at(5, 8), fps=0.1), QUESTION)
    assert "Frame from 00:50:" in processor.decode(inputs["input_ids"][0])
    with salicache.pruning(model, preset="compact") as session:
        sequences = model.generate(**inputs, max_new_tokens=3)
    assert "green" in processor.decode(sequences[0, -3:]).lower()
    assert session.report.plans[0].encoded_frames == (0, 5, 6)
    assert session.report.kv_bytes_before >= 10 * session.report.kv_bytes_after
    assert salicache.model_geometry(model) == salicache.model_geometry(DEFAULT_MODEL)


def test_pruned_and_packed_stay_far_closer_than_no_video(loaded):
    comparison = AgreementEval(*loaded, salicache.read_video(ball_at(1, 2)), "Describe this video.", 12)
    comparison.writes_answers = False
    every = methods(salicache.Options(), presets=salicache.PRESETS)
    chosen = {name: every[name] for name in ("salicache", "preset:near-lossless", "blind")}
    _, pruned, lossless, blind = (trial["mean_kl"] for trial in comparison.run(UNPRUNED | chosen).values())
    assert lossless < 0.002 < pruned < blind / 2


def test_a_stream_remembers_an_old_event(loaded):
    stream = salicache.Stream(*loaded, token_budget=192 + 2 * (13 + 32))
    for minute, frame in enumerate(ball_at(0, 40)):
        stream.add(frame, 60 * minute)
    stream.add(np.full_like(frame, 60), 60 * 40)
    assert "green" in stream.ask(QUESTION, max_new_tokens=3).lower()
