"""`salicache prune`"""

from pathlib import Path
from typing import Any

import click

from salicache.budget import Row, Sizer, tiers
from salicache.cli import common
from salicache.cli.reading import Reader, reader_options
from salicache.geometry import model_geometry
from salicache.options import resolve_options


@click.command("prune")
@click.argument("path", metavar="VIDEO")
@click.option("--model", default="llava-onevision-7b", help="A known name, a Hub id, or a config.json.")
@reader_options(32)
@common.keep_option
@common.preset_option
@common.budget_options
@common.overlay_option
@common.json_option
def command(path: str, model: str, reader: Reader, overlay: Path | None, as_json: bool, **chosen: Any) -> None:
    """Show what pruning would keep of VIDEO, a file or a folder of images. It needs no weights.

    The bytes are those of the video's own tokens and markers; a question adds its own.
    """
    from salicache.overlay import check_target, write_overlay
    from salicache.planning import plan_video

    options, geometry = resolve_options(**chosen), model_geometry(model)
    if overlay:
        check_target(overlay, Path(path))
    video = reader.read(path)
    count = len(video.frames)
    plan = plan_video(video.frames, geometry, options)

    markers = geometry.marker_tokens(count)
    sizer = Sizer(geometry, options)
    plan = plan.limited(sizer.fit([Row(markers, plan.tokens_after)])[0])
    rows = [Row(markers, plan.tokens_after)]
    packed = [f"int{bits}" for bits, _ in tiers(rows, options) if bits < 16] if options.bits else []
    figures = {
        "model": model,
        "frames": count,
        "width": video.width,
        "height": video.height,
        "duration_s": video.duration_s,
        "timestamps_s": video.timestamps_s,
        "tokens_per_frame": plan.weights.shape[1],
        "kept_per_frame": plan.quotas,
        "frames_encoded": len(plan.encoded_frames),
        "marker_tokens": markers,
        "tokens_before": plan.tokens_before,
        "tokens_after": plan.tokens_after,
        "kv_bytes_before": (plan.tokens_before + markers) * geometry.kv_bytes_per_token,
        "kv_bytes_after": sizer.bytes(rows),
        "kv_dtype": "+".join(["float16", *packed]),
        "source": "derived",
    }
    if overlay:
        write_overlay(overlay, video, plan, geometry, options.merge)
        common.progress(f"Wrote {overlay}")
    if as_json:
        common.print_json(figures)
        return
    click.echo(f"{path}: {video.width}x{video.height}, {video.duration_s:.1f} s, for {model} (derived from its shape)")
    click.echo(f"  Frames         {count} sampled, {len(plan.encoded_frames)} encoded")
    click.echo(f"  Frame quotas   {' '.join(map(str, plan.quotas))}")
    common.print_savings(figures)
