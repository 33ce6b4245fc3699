"""What `salicache eval` measures, at 25% and 10% kept and for every preset, encoding each clip only once.

    python benchmarks/video_quality.py CLIP... -o RESULT.json

Ablations are teacher-forced only, so they have no BLEU, ROUGE-L or exact match.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
import transformers

import salicache
from salicache.cli.common import DEFAULT_MODEL, LONGEST_SIDE
from salicache.evaluation.comparison import Comparison
from salicache.evaluation.methods import methods
from salicache.evaluation.scores import score_clip, score_method
from salicache.loading import load_model

FRAMES, NEW_TOKENS = 8, 48


def tables():
    """(table, methods, whether to generate answers)"""
    for keep in (0.25, 0.1):
        options = salicache.resolve_options(keep=keep)
        compared, table = methods(options), f"keep {keep}"
        yield table, compared, True
        ablated = methods(options, ablate=True).items()
        yield f"ablation {keep}", {name: each for name, each in ablated if name.startswith(("no-", "sali"))}, False
    presets = {f"preset:{name}": each for name, each in salicache.PRESETS.items() if name != "default"}
    yield "presets", presets, True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--question", action="append", help="repeatable")
    arguments = parser.parse_args()
    model, processor = load_model(DEFAULT_MODEL)
    results = {"version": 1, "source": "measured", "model": DEFAULT_MODEL, "device": str(model.device)}
    results |= {"software": {"torch": torch.__version__, "transformers": transformers.__version__}}
    results |= {"frames": FRAMES, "max_new_tokens": NEW_TOKENS, "clips": [path.name for path in arguments.clips]}
    features = defaultdict(dict)
    for question in arguments.question or ["Describe this video."]:
        references, scores = [], defaultdict(list)
        for path in arguments.clips:
            video = salicache.read_video(path, FRAMES, max_side=LONGEST_SIDE)
            comparison = Comparison(model, processor, video, question, NEW_TOKENS, features[path])
            reference = comparison.reference()
            references.append(score_clip(reference, reference))
            for table, compared, answers in tables():
                for trial in comparison.trials(reference, compared, answers):
                    scores[table, trial.method].append(score_clip(trial, reference))
            print(f"{path.name}: {reference.text}", flush=True)
        section = results.setdefault("questions", {})[question] = {"unpruned": references}
        for (table, method), clips in scores.items():
            figures = score_method(clips, references)
            section.setdefault(table, {})[method] = {**figures, "clips": clips}
            print(
                question, table, method, {key: value and round(value, 4) for key, value in figures.items()}, flush=True
            )
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
