"""What it takes to get 32 frames out of a clip, scaled for a vision tower, with each decoder.

    python benchmarks/video_decoding.py CLIP... -o RESULT.json

"opencv" is what vLLM does by default. "auto" is NVDEC where that can be used; its frames are compared with the CPU's.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import salicache

FRAMES, SIDE, ROUNDS, THREADS = 32, 512, 3, 3


def opencv(path):
    capture = cv2.VideoCapture(str(path))
    wanted = set(np.linspace(0, capture.get(cv2.CAP_PROP_FRAME_COUNT) - 1, FRAMES, dtype=int))
    frames = (capture.retrieve()[1] for index in range(max(wanted) + 1) if capture.grab() and index in wanted)
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in frames])


def timed(job):
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    job()
    return time.process_time() - cpu_s, time.perf_counter() - wall_s


def measure(path):
    jobs = {name: partial(salicache.read_video, path, FRAMES, max_side=SIDE, decoder=name) for name in ("cpu", "auto")}
    reference = jobs["cpu"]().frames.astype(np.int16)
    with ThreadPoolExecutor(THREADS) as pool:  # as in a server, which also uses each decoder again
        videos = list(pool.map(lambda _: jobs["auto"](), range(2 * THREADS)))
    results = {
        "auto_decoders": sorted({video.decoder for video in videos}),
        "worst_frame_mean_difference": max(np.abs(v.frames - reference).mean((1, 2, 3)).max() for v in videos),
    }
    jobs["opencv"] = partial(opencv, path)
    rounds = [[timed(job) for job in jobs.values()] for _ in range(ROUNDS)]
    for name, times in zip(jobs, zip(*rounds, strict=True), strict=True):
        results[name] = dict(zip(("cpu_s", "wall_s"), map(statistics.median, zip(*times, strict=True)), strict=True))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    results = {"source": "measured", "frames": FRAMES, "max_side": SIDE, "clips": {}}
    for path in arguments.clips:
        results["clips"][path.name] = measure(path)
        print(path.name, results["clips"][path.name], flush=True)
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
