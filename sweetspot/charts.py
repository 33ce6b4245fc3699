"""Pictures of a profile, a roofline and a comparison. Figures are drawn without pyplot, so no display is needed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from sweetspot.files import file_errors
from sweetspot.hardware.roofline import Roofline
from sweetspot.model.prediction import predict
from sweetspot.model.profile import Profile
from sweetspot.replay.comparison import short_name
from sweetspot.replay.result import Row


def new_figure(title: str, width: float, height: float = 4.8) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    with file_errors("write", path), rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=110)


def log_axes(axes: Axes, base: int = 10) -> None:
    """Logarithmic in both directions, with plain numbers."""
    axes.set_xscale("log", base=base)
    axes.set_yscale("log", base=base)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())


def draw_profile(profile: Profile, concurrency: float, path: Path) -> None:
    """The efficiency map and, where the profile holds observations, measured against predicted."""
    panels = 2 if profile.observations else 1
    figure = new_figure(f"{profile.name} ({profile.source})", width=6.2 * panels)
    _efficiency_map(figure, figure.add_subplot(1, panels, 1), profile, concurrency)
    if profile.observations:
        _parity(figure, figure.add_subplot(1, panels, 2), profile)
    save(figure, path)


def draw_roofline(result: Roofline, title: str, path: Path) -> None:
    figure = new_figure(title, width=8)
    axes = figure.add_subplot()
    intensities = [phase.flops_per_byte for phase in result.phases]
    ridge = result.ridge_flops_per_byte
    corners = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 3])
    axes.plot(corners, np.minimum(result.peak_tflops, corners * result.bandwidth_gb_s / 1000), "k", label="ceiling")
    for phase in result.phases:
        label = phase.phase if phase.phase == "prefill" else f"decode, {phase.concurrency:g} in flight"
        label += f": {phase.bound}-bound, {phase.share_of_ceiling:.0%} of the ceiling"
        axes.plot(
            [phase.flops_per_byte] * 2, [phase.achieved_tflops, phase.ceiling_tflops], "o:", markevery=[0], label=label
        )
    log_axes(axes)
    axes.set(xlabel="operational intensity (FLOPs a byte)", ylabel="TFLOP/s")
    axes.legend(loc="lower right")
    save(figure, path)


def draw_comparison(rows: Sequence[Row], target_ms: float, budget_kwh: float | None, title: str, path: Path) -> None:
    """A line for each row: its energy a day with its range, and its time a token."""
    figure = new_figure(title, width=12, height=1.8 + 0.35 * len(rows))
    energy, speed = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for line, row in enumerate(rows):
        colour = "tab:green" if row["largest_within_budget"] else "tab:blue" if row["meets_target"] else "tab:grey"
        if row["kwh_per_day"] is not None:
            energy.barh(line, row["kwh_per_day"], color=colour, alpha=0.6)
            energy.plot(row["kwh_per_day_range"], [line, line], "k|-", linewidth=1)
        if row["token_p50_ms"] is not None:
            speed.plot([row["token_p50_ms"], row["token_p95_ms"]], [line, line], "o-", markevery=[0], color=colour)
    labels = [
        f"{short_name(row['model'])}, {row['gpus']} × {row['gpu']} "
        f"({row['source']}{', too slow' * (not row['meets_target'])})"
        if row["gpus"]
        else f"{short_name(row['model'])} cannot run on {row['gpu']}"
        for row in rows
    ]
    energy.set_yticks(range(len(rows)), labels, parse_math=False)
    energy.set(xlabel="kWh a day with idle, and its range", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    for axes, limit, name in ((energy, budget_kwh, "budget"), (speed, target_ms, "target")):
        if limit is not None:
            axes.axvline(limit, color="crimson", linestyle="--", label=name)
            axes.legend(loc="upper right")
    speed.set(xlabel="time a token, median to 95th percentile (ms)", xlim=(0, None))
    save(figure, path)


def _efficiency_map(figure: Figure, axes: Axes, profile: Profile, concurrency: float) -> None:
    (least_in, most_in), (least_out, most_out) = profile.fitted_range[:2]
    inputs = np.geomspace(max(1, min(least_in, 64)), max(most_in, 4096), 120)
    outputs = np.geomspace(max(1, min(least_out, 64)), max(most_out, 4096), 120)
    joules = (
        predict(inputs, outputs[:, None], concurrency=concurrency, profile=profile).energy_joules / outputs[:, None]
    )
    mesh = axes.pcolormesh(inputs, outputs, joules, norm=LogNorm(), cmap="viridis_r", rasterized=True)
    ticks = LogLocator(subs=(1, 2, 5))
    bar = figure.colorbar(mesh, ax=axes, label="joules per output token", ticks=ticks, format="%g")
    bar.minorticks_off()
    best = np.array([profile.energy.sweet_spot(each, 0, concurrency) for each in inputs])
    axes.plot(inputs, best, color="crimson", linewidth=2, label="sweet spot")
    corners = [least_in, most_in, most_in, least_in, least_in], [least_out, least_out, most_out, most_out, least_out]
    axes.plot(*corners, color="white", linestyle="--", label="fitted range")
    log_axes(axes, base=2)
    axes.set(xlim=inputs[[0, -1]], ylim=outputs[[0, -1]], xlabel="input tokens", ylabel="output tokens")
    axes.set_title(f"Efficiency at {concurrency:,g} in flight")
    axes.legend(loc="upper left", facecolor="lightgrey")


def _parity(figure: Figure, axes: Axes, profile: Profile) -> None:
    cells = np.array(profile.observations)
    inputs, outputs, loads, cached, measured = (cells[:, k] for k in range(cells.shape[1]))
    predicted = predict(inputs, outputs, concurrency=loads, cached_tokens=cached, profile=profile).energy_joules
    span = [min(measured.min(), predicted.min()) / 1.5, max(measured.max(), predicted.max()) * 1.5]
    axes.plot(span, span, color="grey", linewidth=1, zorder=0)
    norm = LogNorm(1, max(2, loads.max()))
    dots = axes.scatter(measured, predicted, c=loads, norm=norm, cmap="plasma", edgecolors="black", linewidths=0.4)
    figure.colorbar(dots, ax=axes, label="requests in flight", format="%g").minorticks_off()
    log_axes(axes)
    axes.set(xlim=span, ylim=span, xlabel="measured joules a request", ylabel="predicted joules a request")
    axes.set_title(f"{len(measured)} cells, in-sample MAPE {np.abs(predicted / measured - 1).mean():.1%}")


def draw_policies(
    rows: Sequence[Row], requests: int, replicas: Mapping[str, Any], span_s: float, title: str, path: Path
) -> None:
    """For `sweetspot simulate`: each row's joules against its latency, and some counts of `replicas` over time."""
    figure = new_figure(title, width=11, height=8)
    panels = figure.subplot_mosaic([["latency", "token"], ["time", "time"]])
    by_latency, by_token, over_time = panels["latency"], panels["token"], panels["time"]
    by_token.sharey(by_latency)
    for name, counts in replicas.items():
        over_time.stairs(counts, np.linspace(0, span_s / 3600, len(counts) + 1), baseline=None, label=name)
    over_time.set(xlabel="hours", ylabel="replicas", ylim=(0, None))
    over_time.legend(loc="upper left", bbox_to_anchor=(1, 1))
    for row in rows:
        joules, label = (
            (row["total_joules"] or row["energy_joules"]) / max(1, requests),
            f"{row['policy']} ({row['ratio']:.2f}×)",
        )
        for axes, name in ((by_latency, "latency_p{}_s"), (by_token, "token_p{}_ms")):
            axes.plot(
                [row[name.format(rank)] for rank in (50, 95)], [joules] * 2, marker="o", markevery=[0], label=label
            )
    by_latency.set(xlabel="latency, median to 95th percentile (s)", xlim=(0, None))
    by_latency.set_ylim(0, 1.1 * by_latency.get_ylim()[1])
    by_latency.set_ylabel(f"joules a request, {'without idle' if rows[0]['idle_joules'] is None else 'idle included'}")
    by_token.set(xlabel="time a token, median to 95th percentile (ms)", xlim=(0, None))
    by_token.legend(loc="upper left", bbox_to_anchor=(1, 1))
    save(figure, path)
