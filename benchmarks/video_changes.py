"""Which frames the plan skips: changed text must be kept, and noise, light, a clock and a still scene must not.

    python -m benchmarks.video_changes CLIP... --baseline CHECKOUT -o RESULT.json

The text is in drawn 1080p clips that go through H.264. Half have digits 20 to 48 pixels high, some with noise, changing
light or a clock. The other half are set in five fonts of 20 to 36 pixels, some faint or red on green. For each CLIP, it
counts the frames that are encoded and times the plan, from 32 even samples and from the frames that the vLLM plugin
would plan from. CHECKOUT holds another version of the project, which plans the same frames in the same run.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import salicache
from salicache.video.decoding import VideoFile
from salicache.video.types import TimeRange
from tests.video import clips

FRAMES, MODELS = 32, ("llava-onevision-7b", "smolvlm2-256m", "qwen3-vl-8b")
FONTS = ("DejaVuSans", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral", "DejaVuSans-Bold")
PAPERS_AND_INKS = ("#fff #000", "#222 #ccc", "#eee #777", "#127 #fd0", "#fff #d22", "#070 #e22")


def typeset(seed):
    """A page in which two digits change and later a word, at the same frames as in `clips.changing_text`."""
    generator, (paper, ink) = np.random.default_rng(seed), PAPERS_AND_INKS[seed % 6].split()
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{generator.choice(FONTS)}.ttf")
    style = {"font": ImageFont.truetype(path, int(generator.choice([20, 20, 24, 28, 36]))), "fill": ink}
    page, tops = Image.new("RGB", (1920, 1080), paper), generator.permutation(np.arange(20, 1040, 48))
    for top in tops[2 : generator.integers(2, 20)]:
        ImageDraw.Draw(page).text((generator.integers(900), top), "Lorem ipsum dolor sit amet 12345", **style)
    numbers = ["".join(pair) for pair in generator.permutation(10)[:4].reshape(2, 2).astype(str)]
    words, lefts = generator.permutation(["Open", "Shut", "Pass", "Fail"]), generator.integers(10, 1600, 2)
    frames = []
    for number, word in ((0, 0), (1, 0), (1, 1)):
        draw = ImageDraw.Draw(frame := page.copy())
        draw.text((lefts[0], tops[0]), f"Errors: {numbers[number]}", **style)
        draw.text((lefts[1], tops[1]), f"State: {words[word]}", **style)
        frames += [np.asarray(frame)] * 4
    return np.stack(frames)


def text_kept(drawing, seeds, baseline):
    """For each model's plan and for the scan: the changes that were kept, and the frames that were taken in vain."""
    found = {name: Counter() for name in (*MODELS, "scan", "baseline")}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            frames, options = drawing(seed), {"preset": "veryfast", "crf": "26", "g": "5"}
            path = clips.write(Path(folder, "a.mp4"), frames, rate=1, options=options)
            video, scanned = salicache.read_video(path, len(frames)), salicache.read_video(path, 5, sample="change")
        taken = {model: salicache.plan_video(video, model).encoded_frames for model in MODELS}
        taken["baseline"] = baseline(video.frames, MODELS[0]).encoded_frames
        taken["scan"] = [round(scanned.timestamps_s[frame]) for frame in scanned.events]
        for name, own in taken.items():
            span = salicache.model_geometry(name).frames_per_token if name in MODELS else 1
            changed = {frame // span for frame in clips.TEXT_CHANGES}
            found[name].update(changes=len(changed), kept=len(changed & {*own}), needless=len({*own} - changed - {0}))
    return found


def planner_of(checkout):
    """The `plan_video` of another version of salicache."""
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(checkout), *sys.path]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "salicache"]:
            del sys.modules[name]
        package = importlib.import_module("salicache")
        if not Path(package.__file__).resolve().is_relative_to(checkout.resolve()):
            sys.exit(f"{checkout} has no salicache; give a checkout of the project.")
        return package.plan_video


def plugin_frames(path, model):
    """What the plugin plans from: frames from the first to the last, which LLaVA's processor has scaled."""
    file = VideoFile(path, salicache.Limits(), TimeRange(), use_nvdec=False)
    numbers = np.linspace(0, len(file.shown_s) - 1, FRAMES)
    chosen = sorted(set((numbers.round() if "qwen" in model else numbers).astype(int).tolist()))

    def size(width, height):  # as the plugin's decoder scales
        wide, high = salicache.model_geometry(model).input_size(width, height, len(chosen))
        return (wide, high) if width * height >= 2 * wide * high else (width, height)

    frames = file.read(chosen, size).frames
    if "qwen" in model:
        return frames
    return np.stack([Image.fromarray(frame).resize((384, 384), Image.Resampling.BICUBIC) for frame in frames])


def planning(frames, model, baseline):
    """The frames that each version encodes, and the least CPU time of 25 plans, taken in turn."""
    found = {"frames": salicache.model_geometry(model).groups(len(frames))}
    for _ in range(25):
        for name, plan_video in (("current", salicache.plan_video), ("baseline", baseline)):
            start_s = time.process_time()
            encoded = len(plan_video(frames, model).encoded_frames)
            cpu_s = min(time.process_time() - start_s, found.get(name, {}).get("cpu_s", np.inf))
            found[name] = {"encoded": encoded, "cpu_s": round(cpu_s, 4)}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--baseline", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    cv2.setNumThreads(1)
    baseline, results = planner_of(arguments.baseline), {"source": "measured", "even": {}, "plugin": {}}
    for path in arguments.clips:
        frames = salicache.read_video(path, FRAMES).frames
        results["even"][path.name] = {model: planning(frames, model, baseline) for model in MODELS}
        served = {model: plugin_frames(path, model) for model in MODELS if model != "smolvlm2-256m"}
        results["plugin"][path.name] = {model: planning(own, model, baseline) for model, own in served.items()}
    seeds = range(1000, 1030)  # the rule was tuned on seeds under 100
    results["text"] = {each.__name__: text_kept(each, seeds, baseline) for each in (clips.changing_text, typeset)}
    arguments.output.write_text(json.dumps(results) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
