"""Runs from other tools' files: the paper's dataset, `trtllm-bench` reports and `vllm bench serve` results."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from sweetspot.errors import InputError
from sweetspot.files import MAX_BYTES, read_text
from sweetspot.fitting.power_log import PowerLog, read_power_log
from sweetspot.fitting.runs import COLUMNS, Run, runs_from
from sweetspot.model.profile import Cell
from sweetspot.tables import parse_table
from sweetspot.tables.records import is_json, json_objects, leaves

# Only the paper's own files may lack a concurrency: there, a run's requests were all sent at once.
_PAPER_COLUMNS = [replace(each, required=False) if each.name == "concurrency" else each for each in COLUMNS]
_LEAST_IN_FLIGHT = 0.8  # one request at a time comes to a little under 1, for the gaps between them


def read_runs(
    paths: Sequence[Path],
    *,
    select: str | None = None,
    power_log: Path | None = None,
    gpus: Sequence[int] | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Run]:
    """The runs of all the files, each recognised by its content.

    `select` names a model in the paper's dataset, and `gpus` the indices that count in the power log.
    """
    log = read_power_log(power_log, gpus, warn) if power_log else None
    runs: list[Run] = []
    models: dict[str, str] = {}
    for path in {path.resolve(): path for path in paths}.values():
        if zipfile.is_zipfile(path):
            runs += _from_dataset(path, select)
            continue
        text = read_text(path)
        if is_json(text):
            objects = json_objects(io.StringIO(text, newline=None), str(path))
            reports = {line: dict(leaves(report)) for line, report in objects}
            for line, report in reports.items():  # --append-result writes one a line
                place = f"{path}, line {line}" if len(reports) > 1 else str(path)
                runs.append(_from_report(report, place, log))
                if model := report.get("model_id") or report.get("engine.model"):
                    models.setdefault(str(model), place)
        else:
            papers = "energy per token" in text[:4096].lower()
            runs += runs_from(parse_table(text, str(path), _PAPER_COLUMNS if papers else COLUMNS))
    if len(models) > 1:
        found = " and ".join(f"{model} ({place})" for model, place in list(models.items())[:2])
        raise InputError(f"The results are of different models: {found}. Fit them apart.")
    return runs


def _from_dataset(path: Path, select: str | None) -> list[Run]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(member.filename): member for member in archive.infolist()}
            summaries = {
                name.stem: member
                for name, member in members.items()
                if name.suffix == ".csv" and name.stem == name.parent.name
            }
            if not summaries:
                raise InputError(f"{path} holds no MODEL/MODEL.csv. If it is a workbook, save it as CSV.")
            chosen = [name for name in summaries if select is None or name.lower() == select.lower()]
            if len(chosen) != 1:
                raise InputError(f"{path}: choose one model with --select, from: {', '.join(sorted(summaries))}.")
            member = summaries[chosen[0]]
            if member.file_size > MAX_BYTES:
                raise InputError(f"{path}: {member.filename} is larger than {MAX_BYTES // 2**20} MiB.")
            data = archive.read(member)
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Download it again.") from None
    return runs_from(parse_table(data, f"{path}: {member.filename}", _PAPER_COLUMNS))


def _from_report(report: dict[str, Any], place: str, log: PowerLog | None) -> Run:
    if "request_info.num_requests" in report:
        run = _from_trtllm_bench(report, place)
    elif "total_output_tokens" in report:
        run = _from_vllm_bench(report, place, log)
    else:
        raise InputError(f"{place} is neither a trtllm-bench report nor a result of vllm bench serve.")
    if run.cell.concurrency < _LEAST_IN_FLIGHT:
        raise InputError(
            f"{place} had {run.cell.concurrency:.2f} requests in flight on average, so its energy includes idle "
            "time. Run it with a fixed concurrency and no request rate."
        )
    return replace(run, cell=run.cell._replace(concurrency=max(1.0, run.cell.concurrency)))


def _from_trtllm_bench(report: dict[str, Any], place: str) -> Run:
    if "energy.total_energy_j" not in report:
        raise InputError(f"{place} has no energy.total_energy_j. Use a newer trtllm-bench, or `sweetspot measure`.")
    concurrency = _positive(report, "request_info.avg_num_concurrent_requests", place)
    if report.get("world_info.max_batch_size"):
        concurrency = min(concurrency, _positive(report, "world_info.max_batch_size", place))  # the rest only queue
    inputs, outputs = (_positive(report, f"request_info.avg_{side}_length", place) for side in ("input", "output"))
    return Run(
        Cell(inputs, outputs, concurrency),
        _positive(report, "request_info.num_requests", place),
        _positive(report, "energy.total_energy_j", place),
        _positive(report, "performance.total_latency_ms", place) / 1000,
    )


def _from_vllm_bench(report: dict[str, Any], place: str, log: PowerLog | None) -> Run:
    if log is None:
        raise InputError(f"{place} holds no energy. Give the nvidia-smi log of the same run with --power-log.")
    if failed := report.get("failed"):
        raise InputError(
            f"{place} has {failed} failed requests, whose energy is counted but not their tokens. Redo it."
        )
    requests, duration_s = _positive(report, "completed", place), _positive(report, "duration", place)
    inputs = _positive(report, "total_input_tokens", place) / requests
    outputs = _positive(report, "total_output_tokens", place) / requests
    if report.get("mean_e2el_ms"):  # Little's law
        concurrency = requests * _positive(report, "mean_e2el_ms", place) / 1000 / duration_s
    elif report.get("mean_ttft_ms") and report.get("mean_tpot_ms"):
        latency_ms = _positive(report, "mean_ttft_ms", place) + _positive(report, "mean_tpot_ms", place) * (outputs - 1)
        concurrency = requests * latency_ms / 1000 / duration_s
    elif report.get("request_rate") in ("inf", math.inf):
        concurrency = _positive(report, "max_concurrency", place) if report.get("max_concurrency") else requests
    else:
        raise InputError(f"{place} gives neither latencies nor a request_rate of inf, so its load is unknown.")
    try:
        # Both this and the log are in local time with no zone, and both are read as if it were UTC.
        saved_s = datetime.strptime(str(report.get("date")), "%Y%m%d-%H%M%S").replace(tzinfo=UTC).timestamp()
    except ValueError:
        raise InputError(f"{place}: date is {report.get('date')!r}; it must be like 20240418-100841.") from None
    joules = log.run_joules(saved_s, duration_s, place)
    return Run(Cell(inputs, outputs, min(concurrency, requests)), requests, joules, duration_s)


def _positive(report: dict[str, Any], path: str, place: str) -> float:
    value = report.get(path)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e15:
        raise InputError(f"{place}: {path} is {'missing' if value is None else repr(value)}; give a number above 0.")
    return float(value)
