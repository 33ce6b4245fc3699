"""The figures in a results file, and a real gateway's quotes beside the meter. Needs no GPU.

    python -m benchmarks.vllm_video.report RESULTS.json [CLIP.mp4...]

The quotes need the clips. They use a profile derived from the model's config and the gateway's default prices for the
vision tower and the decoder, so nothing in them is fitted to the run. What the run did not finish is left out.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from benchmarks.vllm_video.load import MODEL, Json, video_request
from sweetspot.engines import EMBEDDED_MODEL
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.layout import load_layout
from sweetspot.model.profile_file import save_profile

_LANGUAGE_MODELS = {"llava-onevision-7b": "qwen2-7b.json", "qwen3-vl-8b": "qwen3-8b.json"}


def _latencies_s(run: Json) -> list[float]:
    return [answer["done_s"] - answer["sent_s"] for answer in run["answers"]]


def figures(runs: dict[str, Json]) -> Json:
    """Of one side on one clip, from its sections by kind."""
    found: Json = {}
    if load := runs.get("load"):
        count = load["requests"]
        found |= {"input_tokens": load["answers"][0]["input_tokens"], "videos_per_s": count / load["duration_s"]}
        found |= {f"{part}_cpu_s": seconds / count for part, seconds in load["cpu_s"].items()}
        if load["energy_joules"] is not None:
            found |= {"joules": load["energy_joules"] / count, "watts": load["energy_joules"] / load["duration_s"]}
    if first := runs.get("first-token"):
        found["first_token_ms"] = 1000 * statistics.median(_latencies_s(first))
    if kv := runs.get("kv"):
        found["kv_blocks"] = kv["blocks"]
    if (alone := runs.get("alone")) and alone["energy_joules"] is not None:
        found["joules_alone"] = alone["energy_joules"] / alone["requests"]
    return found


def quotes(environment: Json, shape: str, clip: Path, side: str, runs: dict[str, Json]) -> Json:
    from tests.gateway.harness import Site

    found, gpu = {}, next(key for key in ("h100", "h200") if key in environment["gpu"].lower())
    with closing(Site()) as site, tempfile.TemporaryDirectory() as folder:
        config = Path(__file__).parents[2] / "measurements/models" / _LANGUAGE_MODELS[shape]
        save_profile(derive(load_layout(config, gpu)), path := Path(folder, "profile.json"))
        video = {"model": shape, "pruning": "plugin", "keep": environment["keep"] if "plugin" in side else 1}
        video["engine_decoder"] = "nvdec" if side == "plugin" else "cpu"
        gateway = site.gateway(site.engine(), name=MODEL, profile=str(path), tokenizer=EMBEDDED_MODEL, video=video)
        for kind in sorted(runs.keys() & {"load", "alone"}):
            run = runs[kind]
            route = f"/v1/energy/quote?concurrency={max(1, sum(_latencies_s(run)) / run['duration_s'])}"
            quoted = gateway.post(route, video_request(clip.read_bytes())).json["energy_joules"]
            error = quoted * run["requests"] / run["energy_joules"] - 1
            found[f"quote_{kind}"] = {"joules": quoted, "error_percent": 100 * error}
    return found


def build_report(results: Json, clips: list[Path]) -> Json:
    runs: dict[tuple[str, str, str], dict[str, Json]] = defaultdict(dict)
    for name, section in results["sections"].items():
        if name.count("/") == 3 and "error" not in section:
            shape, kind, side, clip = name.split("/")
            runs[shape, clip, side][kind] = section
    report: Json = defaultdict(lambda: defaultdict(dict))
    paths = {clip.stem: clip for clip in clips}
    for (shape, clip, side), each in runs.items():
        report[shape][clip][side] = found = figures(each)
        if clip in paths and side != "evs" and "joules" in found:
            found |= quotes(results["environment"], shape, paths[clip], side, each)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("clips", type=Path, nargs="*")
    options = parser.parse_args()
    report = build_report(json.loads(options.results.read_text()), options.clips)
    print(json.dumps(json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 3)), indent=2))


if __name__ == "__main__":
    main()
