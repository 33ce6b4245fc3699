"""`salicache eval`: scoring pruning beside baselines with as many tokens."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from salicache.cli import common
from salicache.cli.reading import VideoReader, reader_options
from salicache.errors import InputError
from salicache.evaluation.questions import Question, read_questions, score
from salicache.options import PRESETS, resolve_options

_ACCURACY_COLUMNS = {
    "visual_tokens": ("tokens", "{:,.0f}"),
    "right": ("right", "{:,}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "standard_error": ("± error", "{:.1%}"),
    "share_of_unpruned": ("of unpruned", "{:.1%}"),
}
_AGREEMENT_COLUMNS = {
    "visual_tokens": ("tokens", "{:,.0f}"),
    "times_fewer_bytes": ("fewer bytes", "{:.2f}x"),
    "top1_agreement": ("top-1", "{:.1%}"),
    "mean_kl": ("mean KL", "{:.4f}"),
    "exact_match": ("exact", "{:.0%}"),
    "bleu": ("BLEU", "{:.1f}"),
    "rouge_l": ("ROUGE-L", "{:.2f}"),
}


@click.command("eval", short_help="Score pruning on your questions, or against the unpruned model.")
@click.argument("paths", metavar="[VIDEO]...", nargs=-1)
@click.option(
    "--questions",
    "questions_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Score accuracy on these JSON lines, each with video, question, answer and perhaps choices and kind.",
)
@common.model_options
@reader_options(8)
@common.keep_option
@common.preset_option
@common.partial_tower_option
@click.option("--question", default="Describe this video.", help="What is asked about each VIDEO.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=48, help="The longest answer.")
@click.option("--ablate", is_flag=True, help="Add rows without each signal, merging, the prior and positions.")
@click.option("--also", type=click.Choice(list(PRESETS)), multiple=True, help="Add a row for a preset; repeatable.")
@common.json_option
def command(
    paths: tuple[str, ...],
    questions_path: Path | None,
    model_name: str,
    device: str | None,
    dtype: str,
    reader: VideoReader,
    question: str,
    max_new_tokens: int,
    ablate: bool,
    also: tuple[str, ...],
    as_json: bool,
    **chosen: Any,
) -> None:
    """Score pruning on your own --questions, or against the unpruned model's answers about each VIDEO.

    Beside it, with as many tokens: random tokens, whole frames, EVS-style pruning, VidCom2; and no video at all.
    """
    if bool(paths) == bool(questions_path):
        raise InputError("Give either videos or --questions, whose file names its own.")
    if reader.frames is None:
        raise InputError("eval gives the unpruned model the same frames, which auto would not fit; give a number.")
    options, questions = resolve_options(**chosen), read_questions(questions_path) if questions_path else []
    paths = paths or tuple(dict.fromkeys(each.video for each in questions))
    for path in paths:  # so that the last file cannot fail after minutes of work on the others
        reader.check(path)
    geometry = common.checked_geometry(model_name, options)

    common.progress(f"Loading {model_name}")
    from salicache.evaluation.accuracy import AccuracyEval
    from salicache.evaluation.methods import UNPRUNED, methods
    from salicache.loading import load_model

    model, processor = load_model(model_name, device, dtype)
    compared, clips = UNPRUNED | methods(options, ablate, {name: PRESETS[name] for name in also}), []
    for number, path in enumerate(paths, 1):
        common.progress(f"[{number}/{len(paths)}] {path}")
        video, own = reader.read(path, geometry, chosen)[0], [each for each in questions if each.video == path]
        if questions:
            trials = AccuracyEval(model, processor, video, own, max_new_tokens).run(compared)
        else:
            from salicache.evaluation.agreement import AgreementEval  # only this needs the `eval` extra

            trials = AgreementEval(model, processor, video, question, max_new_tokens).run(compared)
        clips.append({"video": path, "methods": trials})
    figures = _accuracy(clips, questions) if questions else _agreement(clips, question)
    if not as_json:
        _print_table(figures["methods"], _ACCURACY_COLUMNS if questions else _AGREEMENT_COLUMNS)
        return
    settings = {"model": model_name, "frames": reader.frames, "keep": options.keep}
    settings |= {"preset": chosen["preset"] or "default", "max_new_tokens": max_new_tokens}
    kv_dtype = "packed" if options.bits else "bfloat16" if "bfloat" in str(model.dtype) else "float16"
    settings |= {} if questions else {"kv_dtype": kv_dtype}
    common.print_json({"version": 1, "source": "measured", **settings, **figures})


def _accuracy(clips: list[dict[str, Any]], questions: list[Question]) -> dict[str, Any]:
    asked, names = [each for clip in clips for each in questions if each.video == clip["video"]], clips[0]["methods"]
    replies = {name: [reply for clip in clips for reply in clip["methods"][name]["replies"]] for name in names}
    scores = score(asked, replies)
    for name in names:
        scores[name]["visual_tokens"] = fmean(clip["methods"][name]["visual_tokens"] for clip in clips)
    rows = [asdict(each) | {"replies": {name: replies[name][at] for name in names}} for at, each in enumerate(asked)]
    return {"methods": scores, "questions": rows}


def _agreement(clips: list[dict[str, Any]], question: str) -> dict[str, Any]:
    from salicache.evaluation.agreement import score_method

    trials = {name: [clip["methods"][name] for clip in clips] for name in clips[0]["methods"]}
    scores = {name: score_method(own, trials["unpruned"]) for name, own in trials.items()}
    return {"question": question, "unpruned": scores.pop("unpruned"), "methods": scores, "clips": clips}


def _print_table(scores: Mapping[str, Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> None:
    width = max(map(len, scores))
    click.echo(" " * width + "".join(f"{title:>13}" for title, _ in columns.values()))
    for name, figures in scores.items():
        cells = ("-" if figures[key] is None else form.format(figures[key]) for key, (_, form) in columns.items())
        click.echo(f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in cells))
    for kind in next(iter(scores.values())).get("kinds", ()):
        marks = (f"{name} {each['kinds'][kind]['accuracy']:.0%}" for name, each in scores.items())
        click.echo(f"{kind}: {', '.join(marks)}")
