"""`fastfagcn doctor`: prints what `doctor.report.examine` finds."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from fastfagcn.doctor.report import examine
from fastfagcn.progress import show_progress

_LISTED_FAILURES = 8
_MESSAGE_LENGTH = 300


def doctor_command(as_json: bool = False, device: str | None = None) -> int:
    # Some containers turn TF32 on through the environment, and its rounding would count as a fault.
    torch.set_float32_matmul_precision("highest")
    with show_progress():
        facts = examine(device)
    print(json.dumps(facts) if as_json else "\n".join(_lines(facts)))
    return 0 if facts["ok"] else 1


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    for name, message in facts["import_errors"].items():
        yield f"{name} cannot be imported: {textwrap.shorten(message, _MESSAGE_LENGTH)}"
    yield f"CUDA kernels: {facts['cuda_kernels']}"
    yield f"GPUs that torch finds: {facts['gpus'] or 'none'}"
    for device in facts["devices"]:
        yield f"\n{device['device']}: {device['hardware']}"
        yield f"  uses the {device['default']} backend: {device['reason']}"
        for result in device["backends"]:
            yield from _lines_of_backend(**result)
    if facts["ok"]:
        verdict = "ok: everything matches the reference"
    elif facts["import_errors"]:
        verdict = f"FAILED: mend the installation of {', '.join(facts['import_errors'])} first"
    else:
        verdict = "FAILED: do not trust those backends here"
    yield f"\n{verdict} ({facts['seconds']:.0f} s)"


def _lines_of_backend(backend: str, checks: int, failures: dict[str, str]) -> Iterator[str]:
    if not failures:
        yield f"  {backend}: all {checks} checks passed"
        return
    yield f"  {backend}: {len(failures)} of {checks} checks FAILED"
    for name, message in list(failures.items())[:_LISTED_FAILURES]:
        yield f"    {name}: {textwrap.shorten(message, _MESSAGE_LENGTH)}"
    if len(failures) > _LISTED_FAILURES:
        yield "    ... and more, which --json lists"
