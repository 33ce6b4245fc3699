"""`salicache ask`: answering a question about a video, with a pruned cache."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from salicache.cli import common
from salicache.cli.reading import VideoReader, reader_options
from salicache.errors import InputError
from salicache.options import resolve_options

_TEMPLATE_TOKENS = 64  # what a chat template puts around the question


@click.command("ask", short_help="Answer a question about a video, with a pruned cache.")
@click.argument("path", metavar="VIDEO")
@click.argument("question")
@common.model_options
@reader_options(8)
@common.keep_option
@common.preset_option
@common.partial_tower_option
@common.budget_options
@click.option("--max-new-tokens", type=click.IntRange(1), default=64, help="The longest answer; budgets hold room.")
@common.overlay_option
@common.json_option
def command(
    path: str,
    question: str,
    model_name: str,
    device: str | None,
    dtype: str,
    reader: VideoReader,
    max_new_tokens: int,
    overlay: Path | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Answer QUESTION about VIDEO, a file or a folder of images, and show the real size of the pruned cache."""
    from salicache.overlay import check_target, write_overlay

    if not question.strip():
        raise InputError("QUESTION is empty; ask something, such as 'Describe this video.'")
    options = resolve_options(**chosen)
    if overlay:
        check_target(overlay, Path(path))
    geometry = common.checked_geometry(model_name, options)
    # The cache is stored at 16 bits or fewer, and a token of the question is seldom under two bytes.
    text_tokens = _TEMPLATE_TOKENS + len(question.encode(errors="replace")) // 2 + max_new_tokens
    video, options, warnings = reader.read(path, geometry, chosen, text_tokens)

    common.progress(f"Loading {model_name}")
    from salicache import prepare_inputs, pruning
    from salicache.loading import at_most_16_bits, load_model

    model, processor = load_model(model_name, device, dtype)
    inputs = prepare_inputs(model, processor, video, question)
    common.progress(f"Answering from {len(video.frames)} frames")
    with pruning(model, preset=at_most_16_bits(options, model)) as session:
        sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)
    report = session.report
    if report is None:
        raise InputError(f"The processor of {model_name!r} put no video in the prompt; check its chat template.")
    warnings += common.warn_of_context(report.positions + max_new_tokens, geometry.context)
    plan, kept = report.plans[0], report.kept[0].cpu().numpy()
    counts = np.bincount(plan.origins(kept) // plan.weights.shape[1], minlength=len(plan.quotas)).tolist()
    figures = {
        "answer": processor.decode(sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip(),
        "model": model_name,
        "keep": options.keep,
        **common.frame_figures(video, counts, geometry.frames_per_token),
        "tokens_before": report.tokens_before,
        "tokens_after": report.tokens_after,
        "kv_bytes_before": report.kv_bytes_before,
        "kv_bytes_after": report.kv_bytes_after,
        "kv_dtype": report.kv_dtype,
        "warnings": warnings,
        "source": "measured",
    }
    if as_json:
        common.print_json(figures)
    else:
        click.echo(f"{figures['answer']}\n")
        common.print_savings(figures)
    if overlay:  # last, so that a full disk cannot cost the answer
        write_overlay(overlay, video, plan, geometry, options.merge, kept)
        common.progress(f"Wrote {overlay}")
