"""The report on running out of memory."""

import json
import re
import resource
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from hookloop import Run
from hookloop.kit import printable
from hookloop_debug._data import fields_summary, layout
from hookloop_debug._fields import Fields, lengths
from hookloop_debug._nested import batch_size
from hookloop_debug._report_files import ReportFiles
from hookloop_debug._text import error_summary, logger

_LONGEST = 5


def report(run: Run, error: Exception, phase: str, batch: Any, names: Fields) -> None:
    in_step = run.split == "train" and phase in ("data", "forward", "backward", "optimizer")
    step = run.step + in_step
    samples = None if batch is None else batch_size(batch, run.batch_indices)
    settings, advice = _advice(run, phase, samples)
    memory, shapes, longest = _memory(run.device), {} if batch is None else layout(batch), {}
    with suppress(RuntimeError):  # the device may no longer answer
        for name, values in lengths(batch, names).items():
            longest[name] = sorted(values.tolist(), reverse=True)[:_LONGEST]
    path = run.dir / "debug" / f"out-of-memory-rank-{run.rank}.jsonl"
    record = {
        "phase": phase,
        "split": run.split,
        "epoch": run.epoch,
        "step": step,
        "rank": run.rank,
        "device": str(run.device),
        "error": str(error),
        "samples": samples,
        "fields": shapes,
        "longest": longest,
        "bytes": memory,
        "try": settings,
        "advice": advice,
    }
    lines = [
        f"out of memory on rank {run.rank}, in epoch {run.epoch} at step {step} ({phase})",
        *([f"batch: {fields_summary(shapes)}"] if shapes else []),
        *(f"longest {name}: {values}" for name, values in longest.items()),
        f"{run.device}: " + ", ".join(f"{k} {n / 2**30:.2f} GiB" for k, n in memory.items()),
        advice,
    ]
    logger.error("%s", "\n  ".join(map(printable, lines)))
    with closing(ReportFiles(run)) as files:
        files.append(path, record)
    if run.device.type == "cuda" and run.holds_dir():
        _save_snapshot(path.with_name(f"cuda-snapshot-rank-{run.rank}-step-{step}.json"))


def _advice(run: Run, phase: str, samples: int | None) -> tuple[dict[str, int], str]:
    if phase == "data":
        return {}, "It ran out while loading data. Try fewer train.workers, or smaller batches."
    if phase not in ("forward", "backward", "evaluation"):
        return {}, "Smaller batches will hardly help here. Try train.strategy=fsdp on more ranks."
    if samples is None:
        return {}, "Try batches of half the size from your loader, and twice the train.accumulate."
    if samples == 1:
        options = "train.activation_checkpointing, train.precision=bf16 or train.strategy=fsdp"
        return {}, f"One sample is too much. Try shorter samples, {options}."
    tokens = run.config.train.micro_batch_tokens
    if tokens and not (phase == "evaluation" and run.config.eval.batch_size):
        half = (tokens + 1) // 2
        return {"train.micro_batch_tokens": half}, f"Try train.micro_batch_tokens={half}."
    option = "eval.batch_size" if phase == "evaluation" else "train.micro_batch_size"
    half = (samples + 1) // 2
    loader = "" if run.batch_indices is not None else ", or that size in a loader of your own"
    return {option: half}, f"Try {option}={half}{loader}."


def _memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "allocated": torch.cuda.memory_allocated(device),
            "reserved": torch.cuda.memory_reserved(device),
            "peak": torch.cuda.max_memory_allocated(device),
            "total": torch.cuda.get_device_properties(device).total_memory,
        }
    if device.type == "mps":
        return {
            "allocated": torch.mps.current_allocated_memory(),
            "reserved": torch.mps.driver_allocated_memory(),
        }
    try:
        status = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    except OSError:
        status = {}
    keys = {"allocated": "VmRSS", "reserved": "VmSize", "peak": "VmHWM"}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = {name: int(status[key]) * 1024 for name, key in keys.items() if key in status}
    return found | {"peak": found.get("peak", peak * (1 if sys.platform == "darwin" else 1024))}


def _save_snapshot(path: Path) -> None:
    try:
        path.write_text(json.dumps(torch.cuda.memory._snapshot(), default=str))
    except (OSError, RuntimeError) as error:  # the cudaMallocAsync backend has none
        logger.warning("there is no CUDA memory snapshot: %s", printable(error_summary(error)))
    else:
        logger.warning("the CUDA memory snapshot is in %s", path)
