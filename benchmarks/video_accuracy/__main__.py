"""SmolVLM2-500M's accuracy on questions with known answers, unpruned and pruned.

    python -m benchmarks.video_accuracy clips FOOTAGE_FOLDER -o RESULT.json
    python -m benchmarks.video_accuracy recordings FOOTAGE_FOLDER -o RESULT.json

`clips` gives every method the same 8 frames. `recordings` gives every method the KV bytes of 8 unpruned frames.
The folder holds the footage and photographs that scenes.py names. A run goes on from the replies that RESULT.json
already has. Tune only on `--half tuning`.
"""

import argparse
import json
import warnings
from functools import cache, partial
from pathlib import Path

import salicache
from benchmarks.video_accuracy import scenes
from benchmarks.video_accuracy.clips import clips
from benchmarks.video_accuracy.recordings import FPS, recordings
from benchmarks.video_accuracy.tower_cache import cache_tower
from salicache.evaluation.accuracy import AccuracyEval
from salicache.evaluation.methods import RENUMBERED, methods
from salicache.evaluation.questions import score
from salicache.loading import load_model
from salicache.video import SparseSamplesWarning

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
QUESTION_TOKENS = 64
WHOLE = salicache.Options(keep=1.0)


def clip_methods(model, processor, frames):
    """Yields each method's name, and a function that gives its video and options."""
    video = salicache.read_video(frames)
    yield "unpruned", lambda: (video, WHOLE)
    yield "blind", lambda: (video, None)
    for keep in (0.25, 0.1):
        for name in ("salicache", "evs", "vidcom2"):
            options = methods(salicache.resolve_options(keep=keep))[name]
            yield f"{name} {keep:.0%}", lambda options=options: (video, options)
    ablations = methods(salicache.resolve_options(keep=0.1), ablate=True)
    for signal, _ in salicache.Options().signals:
        yield f"no-{signal} 10%", lambda signal=signal: (video, ablations[f"no-{signal}"])


def recording_methods(model, processor, frames):
    geometry = salicache.model_geometry(model)

    @cache
    def whole(sample):
        return salicache.read_video(frames, scenes.FRAMES, fps=FPS, sample=sample), WHOLE

    @cache
    def fitted(sample):
        ids = salicache.prepare_inputs(model, processor, whole(sample)[0], "")["input_ids"][0].tolist()
        tokens = len(ids) - ids[::-1].index(model.config.image_token_id)  # the question comes on top, for every method
        text = tokens - geometry.positions(scenes.SIZE, scenes.SIZE, scenes.FRAMES)
        budget = {"token_budget": tokens + QUESTION_TOKENS, "reserve_tokens": QUESTION_TOKENS, "text_tokens": text}
        return salicache.fit_video(frames, geometry, fps=FPS, sample=sample, **budget)

    def pruned(name, sample):
        video, options = fitted(sample)
        return video, methods(options)[name]

    for sample, label in (("even", ""), ("change", " by change")):
        yield "unpruned" + label, partial(whole, sample)
        for name in ("salicache", "evs"):
            yield name + label, partial(pruned, name, sample)
    yield RENUMBERED, partial(pruned, "salicache", "even")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", choices=("clips", "recordings"))
    parser.add_argument("footage", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--half", choices=scenes.FOOTAGE, default="reporting")
    parser.add_argument("--features", type=Path, help="a folder that keeps the vision tower's output between runs")
    parser.add_argument("--methods", nargs="+", help="run only these, such as unpruned 'evs 10%%'")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", SparseSamplesWarning)
    model, processor = load_model(MODEL, dtype="bfloat16")
    if arguments.features:
        cache_tower(model, arguments.features)
    results = {"source": "measured", "model": MODEL, "half": arguments.half, "dtype": "bfloat16", "videos": {}}
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else results
    videos, methods_of = (clips, clip_methods) if arguments.videos == "clips" else (recordings, recording_methods)
    asked = []
    for frames, questions in videos(arguments.half, arguments.footage):
        done = results["videos"].setdefault(questions[0].video, {})
        evaluation_of = cache(partial(AccuracyEval, model, processor, questions=questions))
        for name, prepare in methods_of(model, processor, frames):
            if name not in done and name in (arguments.methods or [name]):
                video, options = prepare()
                done[name] = evaluation_of(video).run({name: options})[name] | {"frames": len(video.frames)}
                arguments.output.write_text(json.dumps(results) + "\n")
        asked.append((questions, done))
    names = [name for name in asked[0][1] if all(name in done for _, done in asked)]
    replies = {name: [reply for _, done in asked for reply in done[name]["replies"]] for name in names}
    results["scores"] = score([question for questions, _ in asked for question in questions], replies)
    arguments.output.write_text(json.dumps(results) + "\n")
    for name, figures in results["scores"].items():
        kinds = "  ".join(f"{kind} {each['right']}/{each['questions']}" for kind, each in figures["kinds"].items())
        print(f"{name:20} {figures['accuracy']:.1%} ± {figures['standard_error']:.1%}  {kinds}")


if __name__ == "__main__":
    main()
