"""`salicache prune`: what pruning would keep of a video, from the model's shape alone."""

from pathlib import Path
from statistics import fmean
from typing import Any

import click

from salicache.budget import CacheSizer, TokenCounts, tiers
from salicache.cli import common
from salicache.cli.reading import VideoReader, reader_options
from salicache.families import model_geometry
from salicache.options import resolve_options

_MOST_LISTED = 128  # frames; --json lists any number


@click.command("prune", short_help="Show what pruning would keep of a video; needs no weights.")
@click.argument("path", metavar="VIDEO")
@click.option("--model", default="llava-onevision-7b", help="A known name, a Hub id, or a config.json.")
@reader_options(32)
@common.keep_option
@common.preset_option
@common.budget_options
@common.overlay_option
@common.json_option
def command(path: str, model: str, reader: VideoReader, overlay: Path | None, as_json: bool, **chosen: Any) -> None:
    """Show what pruning would keep of VIDEO, a file or a folder of images. It needs no weights.

    The bytes are those of the video's own tokens and markers; a question adds its own.
    """
    from salicache.overlay import check_target, write_overlay
    from salicache.planning import plan_video

    resolve_options(**chosen)  # refuses a bad option before the video is read
    geometry = model_geometry(model)
    if overlay:
        check_target(overlay, Path(path))
    video, options, warnings = reader.read(path, geometry, chosen)
    count, span = len(video.frames), geometry.frames_per_token
    plan = plan_video(video.frames, geometry, options, grids=geometry.grids(video.width, video.height, count))

    times_s = [fmean(video.timestamps_s[at : at + span]) for at in range(0, count, span)]
    labelled = [times_s[frame] for frame in plan.labelled_frames(options)]
    markers, all_markers = (geometry.marker_tokens(len(each), each) for each in (labelled, times_s))
    sizer = CacheSizer(geometry, options)
    rows = sizer.fit([TokenCounts(markers, plan.tokens_after)])
    plan = plan.limited(rows[0].visual)
    positions = geometry.positions(video.width, video.height, count)
    positions = min(positions, max(markers + plan.tokens_after, geometry.context or positions))
    packed = [f"int{bits}" for bits, _ in tiers(rows, options) if bits < 16] if options.bits else []
    figures = {
        "model": model,
        "keep": options.keep,
        "width": video.width,
        "height": video.height,
        "duration_s": video.duration_s,
        "tokens_per_frame": plan.weights.shape[1],
        "frames_per_token": span,
        **common.frame_figures(video, plan.quotas, span),
        "frames_encoded": sum(min(span, count - group * span) for group in plan.encoded_frames),
        "marker_tokens": markers,
        "tokens_before": plan.tokens_before,
        "tokens_after": plan.tokens_after,
        "kv_bytes_before": (plan.tokens_before + all_markers) * geometry.kv_bytes_per_token,
        "kv_bytes_after": sizer.bytes(rows),
        "kv_dtype": "+".join(["float16", *packed]),
        "positions": positions,
        "warnings": warnings + common.warn_of_context(positions, geometry.context),
        "source": "derived",
    }
    if overlay:
        write_overlay(overlay, video, plan, geometry, options.merge)
        common.progress(f"Wrote {overlay}")
    if as_json:
        common.print_json(figures)
        return
    start_s, end_s = reader.arguments.get("start_s", 0), reader.arguments.get("end_s")
    length = f"{start_s:.1f} to " * bool(start_s or end_s) + f"{video.duration_s:.1f} s"
    click.echo(f"{path}: {video.width}x{video.height}, {length}, for {model} (derived from its shape)")
    click.echo(f"  Frames         {count} sampled, {figures['frames_encoded']} encoded")
    if reader.arguments["sample"] == "change" and count <= _MOST_LISTED:
        click.echo(f"  Times          {' '.join(f'{time_s:.1f}' for time_s in video.timestamps_s)} s")
    if count <= _MOST_LISTED:
        click.echo(f"  Frame quotas   {' '.join(map(str, figures['kept_per_frame']))}")
    common.print_savings(figures)
