"""`spoc devices` and `spoc doctor`."""

import sys
import textwrap
from typing import Any

import attrs
import numpy as np
import typer

from spoc import options
from spoc.cli.common import DeviceOption, JsonOption, VerboseOption, print_json
from spoc.compiler import compile_kernel
from spoc.device import Device, fault_of
from spoc.discovery import Finding, candidates_for, diagnose, get_device
from spoc.errors import SpocError, UnavailableError
from spoc.memory import to_device
from spoc.profiling import timed
from spoc.text import format_bytes, format_table, printable

_DOUBLE = "__kernel void twice(__global int* x) { x[get_global_id(0)] *= 2; }"


def _findings(name: str | None) -> list[Finding]:
    if name is None:
        return diagnose()
    try:
        return [Finding(device.id, device, fault_of(device)) for device in candidates_for(name)]
    except UnavailableError as error:
        return [Finding(name, None, error)]


def devices(device: DeviceOption = None, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """List the devices that work. A star marks the default."""
    findings = _findings(device)
    working = [found.device for found in findings if found.device and not found.fault]
    # With none, this raises the error that says what to install.
    default = get_device(None if working else device)
    if json:
        print_json(
            [
                attrs.asdict(d.info)
                | {"backend": d.backend, "features": sorted(d.info.features), "default": d is default}
                for d in working
            ]
        )
        return
    rows = [
        [
            f"{d.id}{' *' * (d is default)}",
            d.name,
            d.info.kind,
            str(d.info.compute_units),
            format_bytes(d.info.total_memory),
            d.info.platform,
        ]
        for d in working
    ]
    print(format_table([["Id", "Name", "Kind", "Units", "Memory", "Platform"], *rows], right=(3, 4)))
    if unusable := [found.subject for found in findings if found.fault]:
        print(f"\nNot usable: {', '.join(unusable)}. `spoc doctor` says why.")


def _exercise(device: Device) -> UnavailableError | None:
    try:
        values = to_device(device, np.arange(4, dtype=np.int32))
        twice = compile_kernel(device, _DOUBLE, "twice")
        timed(device, lambda: twice(values, grid=4, block=1))
        reason = None if values.numpy().tolist() == [0, 2, 4, 6] else "it computes a wrong result"
    except SpocError as error:
        reason = str(error)
    remedy = f"Update its driver ({device.info.platform} {device.info.driver}), or choose another with $SPOC_DEVICE."
    return UnavailableError(f"{device.id} compiles a kernel, but does not run it: {reason}", remedy) if reason else None


def _check(found: Finding) -> dict[str, Any]:
    fault = found.fault or (_exercise(found.device) if found.device else None)
    info = found.device and found.device.info
    return {
        "subject": found.subject,
        "ok": fault is None,
        "name": info and f"{info.name} ({info.platform} {info.driver})",
        "reason": fault and fault.reason,
        "remedy": fault and fault.remedy,
    }


def doctor(device: DeviceOption = None, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Try each backend and device, and say how to mend those that fail. Exits with 1 if none works."""
    checks = [_check(found) for found in _findings(device)]
    is_well = any(check["ok"] for check in checks)
    if is_well and device is None and (requested := options.requested_device()):
        try:
            get_device()
        except SpocError as error:
            is_well = False
            remedy = "Set it to an id from above, or run: unset SPOC_DEVICE"
            checks.append(
                {
                    "subject": "$SPOC_DEVICE",
                    "ok": False,
                    "name": requested,
                    "reason": str(error),
                    "remedy": remedy,
                }
            )
    if json:
        print_json(checks)
    else:
        for check in checks:
            print(
                printable(
                    f"{'ok      ' if check['ok'] else 'unusable'}  {check['subject']}  {check['name'] or ''}".rstrip()
                )
            )
            if not check["ok"]:
                print(textwrap.indent(printable(f"{check['reason']}\n{check['remedy']}"), " " * 10))
        print(printable(f"\nPython {sys.version.split()[0]}; cache in {options.default_cache_dir()}"))
    raise typer.Exit(0 if is_well else 1)
