"""What the traffic in a ledger would have drawn with stock serving, and what else would have saved."""

import math
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from sqlalchemy import Connection

from serving.ledger.budgets import iso_time
from serving.ledger.retention import kept_since
from serving.ledger.scope import BOUNDARY, Scope
from serving.ledger.training_windows import windows_of
from serving.savings.calibration import Calibrated, calibrate, is_vouched, shows_speed
from serving.savings.scaling import removed_shares, scaling_joules
from serving.savings.scenario import FEATURES, Scenario, savings_by_feature
from serving.savings.suggestions import suggest
from serving.savings.traffic import Segment, is_paced, read_segments
from sweetspot import Profile
from sweetspot.fitting.learner import learn
from sweetspot.footprint import Factors
from sweetspot.model.speculation import speculating
from sweetspot.pacing import Paces
from sweetspot.replay.deployment import Deployment
from sweetspot.scheduling.settings import SchedulingSettings

WARNINGS = {
    "first_release_rows": "Some requests were recorded before schema 0003, without holding or settings. Their "
    "energy counts, but of their savings only truncation does, as it was estimated then.",
    "not_replayed": "Some requests could not be replayed, since their profile is unknown or has no times. Their energy "
    "counts, without idle unless it was metered. Give --profile.",
    "idle_unknown": "Some replicas have no meter and no idle power in their profile, so their idle energy is left out.",
    "profile_mismatch": "Some requests were priced with the profile of another model or engine, and no meter.",
    "profile_unverified": "Some requests were priced with a profile that could not be checked, and no meter.",
    "speed_assumed": "Hardly any answer ran unpaced, so the engine's full speed is taken from a profile that may not "
    "describe it. Leave a few requests unpaced to narrow the range.",
    "truncation_cost_more": "Truncation cost more than it saved. Each move of a cut loses the prefix cache, and a "
    "summary has its own cost; these chats ended before that was repaid. Raise the limit.",
    "requests_pruned": "Older requests have been pruned, and cannot be replayed. These figures begin on the first day "
    "that is kept; `sweetspot report` still has the energy of the earlier ones.",
    "search_cut_short": "The time ran out before every setting was tried. Give --search-s more.",
}
_REPLAY_ERROR = 0.15  # of a saving; see docs/results.md
_SPEED_ERROR = 0.5
_CARD_ERROR = 0.25  # stock serving's watts differ by a tenth between hosts with the same kind of GPU
_LEAST_ERROR = 0.03  # of the baseline
_MOST_SUGGESTIONS = 5


def savings(
    connection: Connection, scope: Scope, factors: Factors, max_added_s: float, search_s: float, profile: Profile | None
) -> dict[str, Any]:
    """The figures of `sweetspot savings`. `profile` replaces those that the ledger names."""
    warnings = set[str]()
    if (kept_at := kept_since(connection)) is not None and kept_at > scope.since:
        scope, warnings = replace(scope, since=kept_at), {"requests_pruned"}
    segments = read_segments(connection, scope)
    parts, idle, slack_joules = dict.fromkeys((*FEATURES, "scaling"), 0.0), list[float](), 0.0
    replayed: dict[Segment, Calibrated] = {}
    removed: dict[Segment, float] = {}
    for model in {segment.model for segment in segments if segment.requests}:
        removed |= removed_shares([each for each in segments if each.model == model])
    for segment in segments:
        saved, error = {"truncation": segment.stated_saved_joules}, _REPLAY_ERROR
        if scenario := _scenario(segment, profile):
            replayed[segment] = calibrated = calibrate(
                segment, scenario, partial(_learned, connection, segment, scenario.profile)
            )
            by_feature = savings_by_feature(calibrated.scenario)
            if segment in removed:
                by_feature["scaling"] = scaling_joules(calibrated.scenario, removed[segment])
            for feature, joules in by_feature.items():
                saved[feature] = saved.get(feature, 0.0) + joules * segment.weight * calibrated.scale
            saved["low_idle"] = saved.get("low_idle", 0.0) + calibrated.low_clock_joules
            unpaced_error = _unpaced_error(segment, calibrated)
            warnings |= {"speed_assumed"} if unpaced_error == _SPEED_ERROR else set()
            error = math.hypot(error, calibrated.scenario.profile.relative_error, calibrated.miss, unpaced_error)
        for feature, joules in saved.items():
            parts[feature] += round(joules, 6)  # two replays that do the same work differ by rounding
            slack_joules += error * abs(round(joules, 6))
        if (joules_idle := _idle_joules(segment, replayed.get(segment))) is not None:
            idle.append(joules_idle)
        warnings |= _warnings(segment, segment in replayed, joules_idle is not None)

    suggestions, complete = suggest(_present(replayed), max_added_s, search_s)
    warnings |= {"search_cut_short"} if search_s and not complete else set()
    warnings |= {"truncation_cost_more"} if parts["truncation"] < 0 else set()
    energy_joules, saved_joules = sum(segment.request_joules for segment in segments), sum(parts.values())
    total_joules = energy_joules + sum(idle)
    requests = sum(segment.requests for segment in segments)
    metered = sum(segment.metered_requests for segment in segments)
    baseline_joules = total_joules + saved_joules
    slack_joules = max(slack_joules, _LEAST_ERROR * baseline_joules) if slack_joules else 0.0
    measured = metered >= 0.99 * requests and all(segment.replica_s == segment.metered_s for segment in segments)
    return {
        "since": iso_time(scope.since or None),
        "requests": requests,
        "first_release_requests": sum(segment.requests for segment in segments if not segment.recorded),
        "replayed_requests": sum(len(segment.sample) for segment in replayed),
        "energy_joules": energy_joules,
        "energy_source": "derived" if not metered else "measured" if measured else "partly measured",
        "idle_joules": sum(idle) if idle else None,
        "total_joules": total_joules if idle else None,
        "baseline_joules": baseline_joules,
        "saved_joules": saved_joules,
        "saved_low_joules": saved_joules - slack_joules,
        "saved_high_joules": saved_joules + slack_joules,
        "saved_share": saved_joules / baseline_joules if baseline_joules > 0 else None,
        "source": "simulated",
        "saved_joules_by": parts,
        "total": factors.footprint(total_joules),
        "saved": factors.footprint(saved_joules),
        "suggestions": [asdict(each) for each in suggestions[:_MOST_SUGGESTIONS]],
        "max_added_s": max_added_s,
        "warnings": [code for code in WARNINGS if code in warnings],
        "boundary": BOUNDARY,
        **asdict(factors),
    }


def _scenario(segment: Segment, profile: Profile | None) -> Scenario | None:
    profile = profile or (segment.setup.profile if segment.setup else None)
    if profile is None or profile.time is None or not segment.requests:
        return None
    scheduling = SchedulingSettings.model_construct(**segment.setup.scheduling if segment.setup else {})
    # Where the engine did not say, the row has 0.
    tokens_per_step = np.average(segment.sample["tokens_per_step"].clip(1), weights=segment.sample["output_tokens"] + 1)
    deployment = Deployment(speculating(profile, round(float(tokens_per_step), 2)), len(segment.upstreams), scheduling)
    return Scenario(segment.sample, deployment, segment.replica_s / deployment.replicas / segment.weight)


def _unpaced_error(segment: Segment, calibrated: Calibrated) -> float:
    """The doubt in a saving, as a share of it, if only the profile says how the engine runs without a pace."""
    if shows_speed(segment.sample).any() or not is_paced(segment.sample).any():
        return 0.0
    vouched = calibrated.scale == 1 and is_vouched(segment, calibrated.scenario.profile)
    return _CARD_ERROR if vouched else _SPEED_ERROR


def _learned(connection: Connection, segment: Segment, start: Profile) -> Profile | None:
    return learn(
        [each for name in segment.upstreams for each in windows_of(connection, name, segment.model).values()], start
    )


def _idle_joules(segment: Segment, calibrated: Calibrated | None) -> float | None:
    """The meter's idle joules, and the replay's for the time that no meter covered."""
    on_s = segment.replica_s
    replayed = calibrated.scenario.as_run.joules(on_s / segment.weight)["idle_joules"] if calibrated else None
    if replayed is None or not on_s:
        return segment.metered_idle_joules if segment.metered_s else None
    return segment.metered_idle_joules + segment.weight * max(0.0, replayed) * (1 - segment.metered_s / on_s)


def _warnings(segment: Segment, replayed: bool, idle_known: bool) -> set[str]:
    codes = {"first_release_rows": not segment.recorded, "not_replayed": segment.requests > 0 and not replayed}
    codes["idle_unknown"] = replayed and not idle_known
    return {code for code, applies in codes.items() if applies} | (set() if segment.metered_s else segment.warnings)


def _present(replayed: dict[Segment, Calibrated]) -> dict[str, list[Scenario]]:
    """By model, the traffic of its newest setup and of those that ran beside it, as sidecars do."""
    newest = {segment.model: segment.first_at for segment in replayed}
    present = defaultdict(list)
    for segment, calibrated in replayed.items():
        if min(segment.last_at, segment.until) >= newest[segment.model]:
            paces = Paces(segment.setup.pace_ms, segment.setup.unread_pace_ms) if segment.setup else Paces()
            present[segment.model].append(
                replace(calibrated.scenario, paces=paces, weight=segment.weight * calibrated.scale)
            )
    return present
