"""`snugfit doctor`."""

import dataclasses
import mmap
import platform
import shutil
from pathlib import Path
from typing import Any

from snugfit.cli.output import JsonFlag, SwapDirOption, reporting_problems, show
from snugfit.errors import SnugfitError, StorageError
from snugfit.system import huge_pages, limits
from snugfit.system.drive import choose_swap_directory, measure_speed
from snugfit.system.endurance import endurance_of
from snugfit.system.kernel import require_kernel
from snugfit.system.mounts import mount_of
from snugfit.system.sensors import find_sensors
from snugfit.units import format_size

_Section = tuple[dict[str, Any], dict[str, str]]  # as `show` takes it


def doctor(swap_dir: SwapDirOption = None, as_json: JsonFlag = False) -> None:
    """Show the memory, the swap drive, the GPUs and the energy sensors."""
    with reporting_problems(as_json):
        if platform.system() != "Linux":
            raise SnugfitError(f"snugfit needs Linux, and this is {platform.system()}.")
        fields: dict[str, Any] = {}
        rows: dict[str, str] = {}
        sections = _software(), _memory(), _drive(swap_dir), _cuda(), _devices(), _sensors()
        for more_fields, more_rows in sections:
            fields |= more_fields
            rows |= more_rows
        show(as_json, fields, rows)


def _software() -> _Section:
    import torch

    try:  # the imports too, since they check torch
        from snugfit.memory.manager import hook_torch

        require_kernel()
        hook_torch()
        works, verdict = True, "works"
    except SnugfitError as error:
        works, verdict = False, f"cannot run: {error}"
    fields = {
        "kernel": platform.release(),
        "machine": platform.machine(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "fast_path": works,
        "recomputing": works,
    }
    system = "Linux {kernel} on {machine}, Python {python}, torch {torch}".format_map(fields)
    return fields, {"system": system, "memory budget": verdict}


def _memory() -> _Section:
    memory = limits.read_limits()
    fields: dict[str, Any] = dataclasses.asdict(memory) | {
        "auto_budget_bytes": limits.AutomaticBudget().total_bytes,
        "page_bytes": mmap.PAGESIZE,
        "huge_pages": huge_pages.policy(),
        "max_map_count": limits.max_mappings(),
    }
    container = format_size(memory.container_bytes) if memory.container_bytes else "none"
    return fields, {
        "memory": f"{format_size(memory.machine_bytes)}, "
        f"{format_size(memory.available_bytes)} available",
        "limits": f"container {container}, {fields['max_map_count']} mappings",
        "auto budget": format_size(fields["auto_budget_bytes"]),
        "page size": f"{format_size(mmap.PAGESIZE)}, huge pages: {fields['huge_pages']}",
    }


def _drive(requested: Path | None) -> _Section:
    try:
        directory = choose_swap_directory(requested)
        speed = measure_speed(directory)
    except StorageError as error:
        return {"swap_dir": None, "swap_problem": str(error)}, {"swap folder": f"unusable. {error}"}
    mount = mount_of(directory)
    drive = f"{mount.source} ({mount.file_system})" if mount else "unknown"
    free_bytes = shutil.disk_usage(directory).free
    fields = {"swap_dir": str(directory), "swap_drive": drive, "swap_free_bytes": free_bytes}
    endurance = endurance_of(directory)
    fields |= {"drive_kind": endurance.kind, "drive_endurance_bytes": endurance.total_bytes}
    return fields | dataclasses.asdict(speed), {
        "swap folder": str(directory),
        "swap drive": f"{drive}, {format_size(free_bytes)} free",
        "endurance": str(endurance),
        "drive speed": f"writes {speed.write_bytes_per_second / 1e6:.0f} MB/s, "
        f"reads {speed.read_bytes_per_second / 1e6:.0f} MB/s, "
        + ("direct I/O" if speed.direct_io else "no direct I/O (slower)"),
    }


def _cuda() -> _Section:
    from snugfit.memory.cuda.device import Gpu, cuda_problem, has_idle_cuda
    from snugfit.report.advice import CPU_WHEEL_ADVICE

    caution = "snugfit's CUDA path has not been run on hardware"
    try:
        gpu = None if (problem := cuda_problem()) else Gpu()
    except (SnugfitError, RuntimeError) as error:
        gpu, problem = None, str(error).strip().partition("\n")[0].rstrip(".")
    if not gpu:
        rows = {"CUDA": f"none: {problem}. {caution}"}
        rows |= {"torch": CPU_WHEEL_ADVICE} if has_idle_cuda() else {}
        return {"cuda": None, "cuda_problem": problem}, rows
    sizes = {"total_bytes": gpu.total_bytes, "free_bytes": gpu.free_bytes()}
    total, free = map(format_size, sizes.values())
    kind = "shared with the host" if gpu.shares_memory else "of its own"
    return {
        "cuda": {"name": gpu.name, "shares_memory": gpu.shares_memory, **sizes},
        "cuda_problem": None,
    }, {"CUDA": f"{gpu.name}, {total} {kind}, {free} free. {caution}"}


def _devices() -> _Section:
    from snugfit.compute.survey import survey

    devices, problem = survey()
    rows = {"OpenCL": f"unavailable: {problem}"} if problem else {}
    for number, device in enumerate(devices, 1):
        verdict = f"{device.sharing} memory" if device.sharing else f"unusable: {device.problem}"
        if device.speedup:
            verdict += f", {device.speedup:.2f}x the CPU alone on a large product"
        rows[f"device {number}"] = f"{device.name} ({device.kind}, {device.driver}), {verdict}"
    pays = any(device.pays for device in devices)
    rows["compute"] = (
        'use "auto": a GPU makes training faster, and changes its last bits'
        if pays
        else 'keep "cpu": no GPU here makes training faster'
    )
    return {
        "devices": [dataclasses.asdict(device) for device in devices],
        "opencl_problem": problem,
        "recommended_compute": "auto" if pays else "cpu",
    }, rows


def _sensors() -> _Section:
    sensors = [{"name": s.name, "covers": s.covers, "problem": s.problem} for s in find_sensors()]
    rows = {
        f"sensor {number}": "{name}, for {covers}".format_map(sensor)
        + (f", unusable. {sensor['problem']}" if sensor["problem"] else "")
        for number, sensor in enumerate(sensors, 1)
    }
    return {"sensors": sensors}, rows or {"energy": "unavailable: no sensor was found"}
