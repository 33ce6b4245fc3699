"""`sweetspot fit --ledger`."""

from dataclasses import asdict, replace
from pathlib import Path

from serving.ledger.database import opened
from serving.ledger.lessons import starting_point, windows_of
from sweetspot.cli.output import figure, print_json, print_rows, print_warnings, warn
from sweetspot.errors import InputError
from sweetspot.learning.learner import LEAST_WORK_S, learn
from sweetspot.profile_file import save_profile


def fit_ledger(ledger: str, upstream: str | None, name: str | None, output: Path | None, as_json: bool) -> None:
    with opened(ledger) as database, database.reading() as connection:
        upstream, model, start = starting_point(connection, upstream)
        windows = list(windows_of(connection, upstream, model).values())
    traffic_s = sum(window.in_flight_s for window in windows)
    if (profile := learn(windows, start)) is None:
        raise InputError(
            f"The meter of {upstream} has seen {traffic_s:.0f} s of requests, and a profile needs {LEAST_WORK_S:g}. "
            "Serve some more, and try again."
        )
    profile = replace(profile, name=name or (output.stem if output else model), model=model, gpu=None, engine=None)
    if output:
        save_profile(profile, output)
    if untold := profile.unidentified_terms:
        warn(
            f"The traffic could not tell the terms {', '.join(untold)} from the others, so they are mostly those of "
            f"{start.name}, scaled. More varied lengths and loads would settle them. [term_unidentified]"
        )
    print_warnings(profile.warnings)
    ranges = profile.fitted_range._asdict()
    if as_json:
        learned = {"profile": profile.name, "upstream": upstream, "windows": len(windows), "traffic_s": traffic_s}
        figures = {"range_percent": 100 * profile.relative_error, "fitted_range": ranges}
        figures |= {"base_watts": profile.base_watts, "idle_watts": profile.idle_watts}
        print_json(
            learned
            | figures
            | {"coefficients": asdict(profile.energy), "unidentified_terms": untold, "warnings": profile.warnings}
        )
        return
    print_rows(
        [
            ("profile", f"{profile.name}, from {figure(traffic_s, 's')} of requests on {upstream}"),
            *((what.replace("_", " "), f"{low:,.0f} to {high:,.0f}") for what, (low, high) in ranges.items()),
            ("range", f"±{profile.relative_error:.1%}"),
            ("base power", figure(profile.base_watts, "W")),
            ("written to", str(output) if output else "nowhere; give -o PROFILE.json"),
        ]
    )
