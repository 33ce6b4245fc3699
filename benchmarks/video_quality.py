"""How close captions stay to the unpruned model's, as `salicache eval` measures it, encoding each clip only once.

    python benchmarks/video_quality.py CLIP... -o RESULT.json

The presets also write captions of their own, for BLEU, ROUGE-L and exact match. `--partial-tower` compares only the two
towers, on the middle 8 of a clip's 32 samples, since the partial one gains and loses most where frames lie close.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import salicache
from salicache.cli.common import DEFAULT_MODEL
from salicache.evaluation.agreement import AgreementEval, score_method
from salicache.evaluation.methods import UNPRUNED, methods
from salicache.loading import load_model
from salicache.sampling import LONGEST_SIDE

FRAMES, NEW_TOKENS, QUESTION = 8, 48, "Describe this video."


def pruning_tables(path):
    """The video, and its methods by table."""
    tables = {f"keep {keep}": methods(salicache.resolve_options(keep=keep), keep == 0.25) for keep in (0.25, 0.1)}
    tables["presets"] = {f"preset:{name}": each for name, each in salicache.PRESETS.items()}
    return salicache.read_video(path, FRAMES, max_side=LONGEST_SIDE), tables


def tower_tables(path):
    video = salicache.read_video(path, 4 * FRAMES, max_side=LONGEST_SIDE)
    middle = slice(start := (len(video.frames) - FRAMES) // 2, start + FRAMES)
    towers = {"whole": salicache.Options(), "partial": salicache.Options(partial_tower=True)}
    return replace(video, frames=video.frames[middle], timestamps_s=video.timestamps_s[middle]), {"tower": towers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--partial-tower", action="store_true")
    arguments = parser.parse_args()
    model, processor = load_model(DEFAULT_MODEL)
    results = {"version": 2, "source": "measured", "model": DEFAULT_MODEL, "device": str(model.device)}
    results |= {"software": {"torch": torch.__version__, "transformers": transformers.__version__}}
    results |= {"frames": FRAMES, "question": QUESTION, "clips": []}
    scores = defaultdict(list)
    for path in arguments.clips:
        video, tables = (tower_tables if arguments.partial_tower else pruning_tables)(path)
        comparison = AgreementEval(model, processor, video, QUESTION, NEW_TOKENS)
        reference = comparison.run(UNPRUNED)["unpruned"]
        for table, compared in tables.items():
            comparison.writes_answers = table == "presets"
            for method, trial in comparison.run(compared).items():
                scores[table, method].append((trial, reference))
        results["clips"].append(path.name)
        for (table, method), pairs in scores.items():
            clips, references = zip(*pairs, strict=True)
            figures = {key: value for key, value in score_method(clips, references).items() if value is not None}
            results.setdefault(table, {})[method] = {**figures, "kl_by_clip": [clip["mean_kl"] for clip in clips]}
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
