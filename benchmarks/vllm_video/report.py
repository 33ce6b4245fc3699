"""The figures in a results file, and a real gateway's quotes beside the meter. Needs no GPU.

    python -m benchmarks.vllm_video.report RESULTS.json [CLIP.mp4...]

The quotes need the clips. Their profile is fitted to the run's text requests and their joules a frame come from its
generated video, so nothing is fitted to a request that is checked. Other quotes use a derived profile and the default
joules a frame. What the run did not finish is left out.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.vllm_video.load import MODEL, Json, video_request
from sweetspot import Profile
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.runs import Cell, Run
from sweetspot.hardware.derivation import derive_profile
from sweetspot.measuring.engines import EMBEDDED_MODEL
from sweetspot.profile_file import save_profile

SIDES = ("stock", "plugin")
_LANGUAGE_MODEL = Path(__file__).parents[2] / "measurements/models/qwen2-7b.json"


def joules(run: Json) -> float:
    return run["energy_joules"] / run["requests"]


def cell(run: Json) -> Cell:
    """Its concurrency is the mean number in flight."""
    answers = run["answers"]
    tokens = (statistics.fmean(answer[name] for answer in answers) for name in ("input_tokens", "output_tokens"))
    return Cell(*tokens, max(1, sum(answer["done_s"] - answer["sent_s"] for answer in answers) / run["duration_s"]))


def compare(sections: Json, clip: str) -> Json:
    sides = {}
    for name in SIDES:
        run = sections[f"load/{name}/{clip}"]
        figures = {"input_tokens": cell(run).input_tokens, "videos_per_s": run["requests"] / run["duration_s"]}
        if run["energy_joules"] is not None:
            figures |= {"joules_per_video": joules(run), "watts": run["energy_joules"] / run["duration_s"]}
        if kv := sections.get(f"kv/{name}/{clip}"):
            figures |= {"kv_blocks_per_video": kv["blocks"], "videos_in_kv": kv["total_blocks"] // kv["blocks"]}
        sides[name] = figures | {f"{part}_cpu_s": s / run["requests"] for part, s in run.get("cpu_s", {}).items()}
    stock, plugin = sides.values()
    return {**sides, "ratio": {name: plugin[name] / stock[name] for name in stock if name in plugin}}


def text_profile(sections: Json) -> Profile | None:
    """The language model's, if there was a meter."""
    texts = [run for name, run in sections.items() if name.startswith("text/") and run["energy_joules"] is not None]
    cells = [cell(run)._replace(concurrency=run["concurrency"]) for run in texts]
    runs = [Run(c, r["requests"], r["energy_joules"], r["duration_s"]) for c, r in zip(cells, texts, strict=True)]
    return fit_profile(runs, "calibration").profile if runs else None


def summarise(environment: Json, sections: Json, clips: list[Path]) -> Json:
    done = [clip for clip in environment["clips"] if all(f"load/{name}/{clip}" in sections for name in SIDES)]
    report = {clip: compare(sections, clip) for clip in done}
    if alone := {
        name: joules(run) for name in SIDES if (run := sections.get(f"alone/{name}", {})).get("energy_joules")
    }:
        report["joules_per_video_alone"] = alone
    if "likeness" in sections:
        report["video_tokens"] = sections["likeness"]
    if profile := text_profile(sections):
        choices: dict[str, tuple[Profile, float | None]] = {}
        if gpu := next((key for key in ("h100", "h200") if key in environment["gpu"].lower()), None):
            choices["quotes_with_no_measurement"] = derive_profile(_LANGUAGE_MODEL, gpu), None
        if tower := sections.get("tower"):
            frame_joules = (joules(tower) - profile.energy.request(*cell(tower))) / environment["generated_frames"]
            report["calibration"] = {"frame_joules": frame_joules, "profile": profile.provenance}
            choices["quotes"] = profile, frame_joules
        if clips := [clip for clip in clips if clip.stem in done]:
            report |= {name: quotes(environment, sections, clips, *each) for name, each in choices.items()}
    return report


def quotes(environment: Json, sections: Json, clips: list[Path], profile: Profile, frame_joules: float | None) -> Json:
    from tests.gateway.harness import Site

    found = {}
    with closing(Site()) as site, tempfile.TemporaryDirectory() as folder:
        save_profile(profile, path := Path(folder, "profile.json"))
        for name, keep in (("stock", 1), ("plugin", environment["plugin"]["salicache"]["keep"])):
            video = {"model": "llava-onevision-7b", "pruning": "plugin", "keep": keep, "frame_joules": frame_joules}
            gateway = site.gateway(site.engine(), name=MODEL, profile=str(path), tokenizer=EMBEDDED_MODEL, video=video)
            runs = [(f"{name}/{clip.stem}", clip, sections[f"load/{name}/{clip.stem}"]) for clip in clips]
            if alone := sections.get(f"alone/{name}"):  # of the run's first clip
                runs += [
                    (f"{name}/alone", clip, alone) for clip in clips if clip.stem == next(iter(environment["clips"]))
                ]
            for label, clip, run in runs:
                route = f"/v1/energy/quote?concurrency={cell(run).concurrency}"
                quoted = gateway.post(route, video_request(clip.read_bytes())).json["energy_joules"]
                error = 100 * (quoted / joules(run) - 1)
                found[label] = {"quoted": quoted, "metered": joules(run), "error_percent": error}
    return found


def build_report(results: Json, clips: list[Path]) -> Json:
    sections = {name: section for name, section in results["sections"].items() if "error" not in section}
    report = summarise(results["environment"], sections, clips)
    if "vary" in sections:
        shared = {name: section for name, section in sections.items() if name.startswith(("kv/", "text/"))}
        varied = {name.removeprefix("varied/"): each for name, each in sections.items() if name.startswith("varied/")}
        report["varied"] = summarise(results["environment"], shared | varied, clips)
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
