"""The rows of `sweetspot simulate`, and the sentence that sums them up."""

from collections.abc import Sequence

from sweetspot.footprint import Factors
from sweetspot.replay.fleet import FleetRun, target_ms
from sweetspot.replay.policies import Policy
from sweetspot.replay.result import Row, joules_with_idle

_MONTH_S = 730 * 3600
_MOST_LATE, _WORTH_IT = 0.02, 0.05
_NEARLY_ALL = 0.75  # of the best saving


def policy_rows(
    runs: Sequence[tuple[Policy, FleetRun]], factors: Factors, price_per_gpu_hour: float | None
) -> list[Row]:
    """Each policy's figures over one span. `ratio` is against the first policy, with idle where it is known."""
    span_s, rows = max(run.end_s for _, run in runs), list[Row]()
    for policy, run in runs:
        profile, replica_s = policy.deployment.profile, float(run.on.mean()) * span_s
        joules = joules_with_idle(run.priced, profile, replica_s)
        footprint = factors.footprint(joules["total_joules"] or run.priced.energy_joules)
        gpu_hours = profile.gpu_count * replica_s / 3600
        costs = [footprint["cost"], None if price_per_gpu_hour is None else price_per_gpu_hour * gpu_hours]
        row = {"policy": policy.name, "changes": list(policy.changes), **joules, "kwh": footprint["energy_kwh"]}
        row |= {"gpu_hours": gpu_hours, "span_s": span_s, "co2e_grams": footprint["co2e_grams"]}
        row["cost_per_month"] = None if costs == [None, None] else sum(filter(None, costs)) * _MONTH_S / span_s
        row["ratio"] = row["kwh"] / rows[0]["kwh"] if rows and rows[0]["kwh"] else 1.0
        rows.append(row | {"target_token_ms": target_ms(policy.deployment), **run.figures})
    return rows


def verdict(rows: Sequence[Row], smaller: Sequence[Row]) -> str:
    """What to change, what that saves, and what callers will notice. `smaller` fleets have stock serving first."""
    stock, tried = rows[0], [*rows, *smaller]
    if min(row["late_share"] for row in rows) > max(_MOST_LATE, stock["late_share"] / 2):
        return (
            f"With stock serving, {stock['late_share']:.0%} of the requests miss the latency targets, and no policy "
            "mends that, so add replicas or relax --target-token-ms before you look for savings."
        )

    def saving(row: Row, measure: str) -> float:
        in_time = row["changes"] and row["late_share"] <= max(_MOST_LATE, stock["late_share"])
        return 1 - row[measure] / stock[measure] if in_time and stock[measure] else 0.0

    # GPU-hours cost far more than their energy, so a fleet that needs them all is judged by its energy.
    measure = "cost_per_month" if any(saving(row, "cost_per_month") >= _WORTH_IT for row in tried) else "kwh"
    best, opening = max(tried, key=lambda row: saving(row, measure)), "The best choice is to"
    if saving(best, measure) < _WORTH_IT:
        return f"Change nothing: no policy that was tried saves {_WORTH_IT:.0%} and keeps the latency targets."
    scaling_adds_little = smaller and best["gpu_hours"] >= (1 - 2 * _WORTH_IT) * smaller[0]["gpu_hours"]
    if scaling_adds_little and saving(smaller[0], measure) >= _NEARLY_ALL * saving(best, measure):
        best, opening = smaller[0], "The answer is just fewer GPUs:"
    saved = [f"{1 - best['ratio']:.0%} of the energy"]
    if best["gpu_hours"] < stock["gpu_hours"]:
        saved.append(f"{1 - best['gpu_hours'] / stock['gpu_hours']:.0%} of the GPU-hours")
    if saving(best, "cost_per_month") > 0:
        saved.append(f"{stock['cost_per_month'] - best['cost_per_month']:,.0f} a month")
    begins, began = (f"{row['first_word_p50_s']:.2f} s" for row in (best, stock))
    start = "as soon" if begins == began else f"after {begins} instead of {began}"
    return (
        f"{opening} {_listed(best['changes'])}, which in simulation saves {_listed(saved)}; the median answer then "
        f"takes {best['latency_p50_s']:.1f} s instead of {stock['latency_p50_s']:.1f} s and begins {start}, and "
        f"{best['late_share']:.1%} of the requests come in minutes that miss the latency targets."
    )


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
