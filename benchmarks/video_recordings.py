"""Sampling a long recording where it changes: the events that it catches, and what the scan costs.

    python -m benchmarks.video_recordings FOOTAGE -o RESULT.json

FOOTAGE, from a fixed camera, plays forwards and backwards for ten minutes, with noise, slowly changing light, a clock
and three events of 2 s that each cover 1% of the picture. The first minute alone shows how the cost grows with length.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
import warnings
from pathlib import Path

import av
import numpy as np

import salicache
from salicache.video import decoding  # noqa: F401 (imported before the clock starts)
from tests.video.clips import watched

SECONDS, FPS, SIDE, FRAMES = 600, 12, 640, 16
EVENTS_S = (101.3, 333.0, 571.7)


def record(path, footage, seconds):
    times_s, pictures = zip(*salicache.iter_frames(footage, FPS, max_side=SIDE), strict=True)

    def scene(time_s):
        return pictures[np.searchsorted(times_s, abs((time_s + times_s[-1]) % (2 * times_s[-1]) - times_s[-1]))]

    size = pictures[0].shape[1::-1]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "superfast"})
        stream.width, stream.height = size
        for pixels in watched(np.arange(seconds * FPS) / FPS, EVENTS_S, size, scene):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def read(path, sample):
    """With no `sample`, a plain decode of every frame, without conversion."""
    start_s = time.process_time()
    if sample:
        with warnings.catch_warnings(action="ignore"):
            video = salicache.read_video(path, FRAMES, sample=sample, decoder="cpu")
        # A frame that only fills a gap can land on an event by luck, so a scan gets no credit for it.
        times_s = [video.timestamps_s[frame] for frame in video.events] if sample == "change" else video.timestamps_s
        found = {"times_s": times_s, "events_caught": sum(any(at <= t < at + 2 for t in times_s) for at in EVENTS_S)}
    else:
        with av.open(str(path)) as container:
            container.streams.video[0].thread_type = "AUTO"
            found = {"frames": sum(1 for _ in container.decode(video=0))}
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return found | {"cpu_s": time.process_time() - start_s, "peak_mib": peak_mib}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    results = {"source": "measured", "footage": arguments.footage.name, "events_s": EVENTS_S, "seconds": {}}
    # A new process for each step, so that each peak of memory is its own.
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for seconds in (SECONDS // 10, SECONDS):
            pool.apply(record, (path := Path(folder, f"{seconds}.mp4"), arguments.footage, seconds))
            found = {sample or "decode": pool.apply(read, (path, sample)) for sample in (None, "change", "even")}
            results["seconds"][seconds] = found
            print(seconds, found, flush=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
