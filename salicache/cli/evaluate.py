"""`salicache eval`"""

from collections.abc import Mapping
from typing import Any

import click

from salicache.cli import common
from salicache.cli.reading import Reader, reader_options
from salicache.geometry import model_geometry
from salicache.options import PRESETS, resolve_options

_COLUMNS = {
    "visual_tokens": ("tokens", "{:,.0f}"),
    "times_fewer_bytes": ("fewer bytes", "{:.2f}x"),
    "top1_agreement": ("top-1", "{:.1%}"),
    "mean_kl": ("mean KL", "{:.4f}"),
    "exact_match": ("exact", "{:.0%}"),
    "bleu": ("BLEU", "{:.1f}"),
    "rouge_l": ("ROUGE-L", "{:.2f}"),
}


@click.command("eval")
@click.argument("paths", metavar="VIDEO...", nargs=-1, required=True)
@common.model_options
@reader_options(8)
@common.keep_option
@common.preset_option
@click.option("--question", default="Describe this video.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=48, help="The longest answer.")
@click.option("--ablate", is_flag=True, help="Add rows without flow, saliency, merging, the prior and positions.")
@click.option("--also", type=click.Choice(list(PRESETS)), multiple=True, help="Add a row for a preset; repeatable.")
@common.json_option
def command(
    paths: tuple[str, ...],
    model_name: str,
    device: str | None,
    dtype: str,
    reader: Reader,
    question: str,
    max_new_tokens: int,
    ablate: bool,
    also: tuple[str, ...],
    as_json: bool,
    **chosen: Any,
) -> None:
    """Score pruning against the unpruned model's own answers about each VIDEO.

    Beside it, with as many tokens: random tokens, whole frames, EVS-style pruning; and no video at all.
    """
    options = resolve_options(**chosen)
    for path in paths:  # so that the last file cannot fail after minutes of work on the others
        reader.read(path, max_side=16)
    model_geometry(model_name)

    common.progress(f"Loading {model_name}")
    from salicache.evaluation import Comparison, methods
    from salicache.evaluation.scores import score_clip, score_method
    from salicache.loading import load_model

    model, processor = load_model(model_name, device, dtype)
    compared = methods(options, ablate, {name: PRESETS[name] for name in also})
    clips = []
    for number, path in enumerate(paths, 1):
        common.progress(f"[{number}/{len(paths)}] {path}")
        video = reader.read(path)
        comparison = Comparison(model, processor, video, question, max_new_tokens)
        reference = comparison.reference()
        trials = [reference, *comparison.trials(reference, compared)]
        clips.append({trial.method: score_clip(trial, reference) for trial in trials})
    references = [clip["unpruned"] for clip in clips]
    scores = {name: score_method([clip[name] for clip in clips], references) for name in compared}
    if not as_json:
        _print_table(scores)
        return
    settings = {
        "model": model_name,
        "frames": reader.frames,
        "keep": options.keep,
        "preset": chosen["preset"] or "default",
    }
    common.print_json(
        {
            "version": 1,
            "source": "measured",
            **settings,
            "question": question,
            "max_new_tokens": max_new_tokens,
            "kv_dtype": "packed" if options.bits else "bfloat16" if "bfloat" in str(model.dtype) else "float16",
            "methods": scores,
            "unpruned": score_method(references, references),
            "clips": [{"video": path, "methods": clip} for path, clip in zip(paths, clips, strict=True)],
        }
    )


def _print_table(scores: Mapping[str, Mapping[str, Any]]) -> None:
    width = max(map(len, scores))
    click.echo(" " * width + "".join(f"{title:>13}" for title, _ in _COLUMNS.values()))
    for name, figures in scores.items():
        click.echo(
            f"{name:<{width}}" + "".join(f"{form.format(figures[key]):>13}" for key, (_, form) in _COLUMNS.items())
        )
