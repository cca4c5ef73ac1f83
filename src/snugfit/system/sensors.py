"""The sensors that measure this machine's energy or power, and how each is read."""

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from snugfit.errors import SnugfitError

COMMAND_TIMEOUT_SECONDS = 3.0
MAX_WATTS = 2000  # more than any one sensor here can truly show

# Rails nest, and sysfs does not say how. So only sets that are known not to overlap are added up.
_RAIL_SETS = {
    ("VDD_IN",): "the whole module",
    ("POM_5V_IN",): "the whole module",
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"): "the module's main rails",  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"): "the module's main rails",  # AGX Xavier
}
_PMIC_LINE = re.compile(r"(\w+)_([AV]) (?:current|volt)\(\d+\)=(-?\d+\.\d+)\2")


class ReadingError(SnugfitError):
    """A sensor answered, but not with a measurement."""


READING_FAILURES = (OSError, ValueError, OverflowError, ReadingError)


@dataclass(frozen=True)
class Counter:
    """A RAPL zone's energy, which starts again from zero when it passes its range."""

    path: Path
    range_microjoules: int

    def read_microjoules(self) -> int:
        microjoules = int(_read(self.path))
        if not 0 <= microjoules <= self.range_microjoules:
            raise ReadingError(f"{self.path} holds {microjoules}, which is outside its range.")
        return microjoules


@dataclass(frozen=True)
class Sensor:
    """A usable one has either `counters`, which do not overlap, or a `gauge` of watts."""

    name: str
    covers: str
    problem: str | None = None
    counters: tuple[Counter, ...] = ()
    gauge: Callable[[], float] | None = None
    period_seconds: float = 1.0

    def read_watts(self) -> float:
        watts = self.gauge() if self.gauge else 0.0
        if not 0 < watts <= MAX_WATTS:
            raise ReadingError(f"It shows {watts:g} W, which cannot be right.")
        return watts


def find_sensors(root: Path = Path("/")) -> list[Sensor]:
    """Best first: counters miss nothing between readings, and a battery can be plugged in."""
    return [*_rapl(root), *_ina3221(root), *_pmic(root), *_battery(root)]


def _rapl(root: Path) -> Iterator[Sensor]:
    # By name, so that cores are left out, and a package that intel-rapl-mmio repeats counts once.
    zones: dict[str, Path] = {}
    for driver in ("intel-rapl", "intel-rapl-mmio"):
        for zone in sorted(root.glob(f"sys/class/powercap/{driver}:*")):
            zones.setdefault(_label(zone / "name"), zone)
    platform = [name for name in zones if name == "psys"]
    packages = [name for name in zones if name.startswith("package-")]
    for names, covers in ((platform, "the processor and its board"), (packages, "the processor")):
        if not names:
            continue
        sensor = Sensor(f"RAPL {' + '.join(names)}", covers)
        try:
            sensor = replace(sensor, counters=tuple(_counter(zones[name]) for name in names))
        except READING_FAILURES as error:
            sensor = replace(sensor, problem=_explain(error))
        yield sensor


def _counter(zone: Path) -> Counter:
    counter = Counter(zone / "energy_uj", int(_read(zone / "max_energy_range_uj")))
    if counter.range_microjoules <= 0:
        raise ReadingError(f"{zone} gives no range for its counter.")
    counter.read_microjoules()
    return counter


def _ina3221(root: Path) -> Iterator[Sensor]:
    rails: dict[str, Callable[[], float]] = {}
    problem = None
    for label, gauge in _rails(root):
        try:
            rails[_read(label)] = gauge
        except READING_FAILURES as error:  # JetPack 4 may keep even the names for root
            problem = _explain(error)
    for names, covers in _RAIL_SETS.items():
        if rails.keys() >= set(names):
            total = partial(_total_watts, [rails[name] for name in names])
            name = f"INA3221 {' + '.join(names)}"
            yield _tried(Sensor(name, covers, gauge=total, period_seconds=0.2))
            return
    if rails or problem:
        unknown = f"It is not known which of its rails ({', '.join(rails)}) make up the total."
        yield Sensor("INA3221", "some of the board's rails", problem or unknown)


def _rails(root: Path) -> Iterator[tuple[Path, Callable[[], float]]]:
    """The file that names each rail, and the rail's gauge."""
    for label in sorted(root.glob("sys/class/hwmon/*/in[123]_label")):
        if _label(label.with_name("name")) == "ina3221":
            channel = label.name[2]
            voltage, current = (label.with_name(f"{k}{channel}_input") for k in ("in", "curr"))
            yield label, partial(_product, 1e-6, voltage, current)  # mV and mA
    for label in sorted(root.glob("sys/bus/i2c/drivers/ina3221x/*/iio:device*/rail_name_[012]")):
        power = label.with_name(f"in_power{label.name[-1]}_input")
        yield label, partial(_product, 1e-3, power)  # mW


def _total_watts(gauges: list[Callable[[], float]]) -> float:
    return sum(gauge() for gauge in gauges)


def _pmic(root: Path) -> Iterator[Sensor]:
    # Earlier models have the command too, but measure no currents.
    if "brcm,bcm2712" not in _label(root / "sys/firmware/devicetree/base/compatible").split("\0"):
        return
    sensor = Sensor("Raspberry Pi PMIC", "the board, without USB devices, HATs or the fan")
    for command in (root / "usr/bin/vcgencmd", root / "usr/local/bin/vcgencmd"):
        if os.path.exists(command):
            yield _tried(replace(sensor, gauge=partial(_pmic_watts, command)))
            return
    yield replace(sensor, problem="It is read with vcgencmd, which is missing. Install that.")


def _pmic_watts(command: Path) -> float:
    amps: dict[str, float] = {}
    volts: dict[str, float] = {}
    for line in _run_vcgencmd(command).splitlines():
        if not (match := _PMIC_LINE.fullmatch(line.strip())):
            raise ReadingError(f"vcgencmd printed {line.strip()!r}, which is not a reading.")
        (amps if match[2] == "A" else volts)[match[1]] = float(match[3])
    if "VDD_CORE" not in amps or amps.keys() - volts.keys():
        raise ReadingError("vcgencmd left out some of the rails.")
    # The 5 V input and the clock's battery have a voltage only.
    return sum(amps[rail] * volts[rail] for rail in amps)


def _run_vcgencmd(command: Path) -> str:
    # A worker forked meanwhile would hold any pipe open, so nothing here waits for one to close.
    # Without close_fds, subprocess uses posix_spawn and needs no pipe of its own.
    reader, writer = os.pipe()
    try:
        os.set_blocking(reader, False)
        status = subprocess.call(
            [command, "pmic_read_adc"],
            stdout=writer,
            stderr=writer,
            close_fds=False,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        output = ""
        with contextlib.suppress(BlockingIOError):
            output = os.read(reader, 4096).decode().strip()  # the firmware's answer is under 1 KiB
    except subprocess.TimeoutExpired:
        raise ReadingError(f"vcgencmd gave no answer in {COMMAND_TIMEOUT_SECONDS:g} s.") from None
    finally:
        os.close(reader)
        os.close(writer)
    if status:
        raise ReadingError(
            f"vcgencmd failed with status {status}: {output!r}. "
            "It needs /dev/vcio, so try joining the group 'video'."
        )
    return output


def _battery(root: Path) -> Iterator[Sensor]:
    batteries = [
        supply
        for supply in _supplies(root)
        if _label(supply / "type") == "Battery" and _label(supply / "present") != "0"
    ]
    if batteries:
        name = f"battery {' + '.join(battery.name for battery in batteries)}"
        gauge = partial(_battery_watts, root, batteries)
        yield _tried(Sensor(name, "the whole machine, with its screen", gauge=gauge))


def _supplies(root: Path) -> list[Path]:
    """The machine's own, and not those of a mouse or a pen."""
    supplies = sorted(root.glob("sys/class/power_supply/*"))
    return [supply for supply in supplies if _label(supply / "scope") != "Device"]


def _battery_watts(root: Path, batteries: list[Path]) -> float:
    statuses = {battery: _read(battery / "status") for battery in batteries}
    states = set(statuses.values())
    # A battery also discharges beside a charger that is too weak, and then shows only a part.
    plugged_in = any(
        _label(supply / "online") not in ("", "0")
        for supply in _supplies(root)
        if _label(supply / "type") != "Battery"
    )
    if states - {"Discharging", "Charging", "Not charging", "Full", "Unknown"}:
        raise ReadingError(f"Its status cannot be understood: {sorted(states)}.")
    if plugged_in or "Charging" in states or "Discharging" not in states:
        raise ReadingError("The machine is on mains power. Unplug it to measure.")
    # Of two batteries, one often rests while the other drains.
    return sum(_drain_watts(battery) for battery in batteries if statuses[battery] == "Discharging")


def _drain_watts(battery: Path) -> float:
    """Drivers give either power or current, and disagree about the sign."""
    with contextlib.suppress(OSError):
        return abs(_product(1e-6, battery / "power_now"))  # uW
    return abs(_product(1e-12, battery / "voltage_now", battery / "current_now"))  # uV and uA


def _tried(sensor: Sensor) -> Sensor:
    try:
        sensor.read_watts()
    except READING_FAILURES as error:
        return replace(sensor, problem=_explain(error))
    return sensor


def _explain(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"Only root may use {error.filename}. Run as root, or have root grant access to it."
    return str(error) if isinstance(error, ReadingError) else f"It cannot be read: {error}."


def _product(scale: float, *paths: Path) -> float:
    for path in paths:
        scale *= int(_read(path))
    return scale


def _label(path: Path) -> str:
    """The text of a file that a driver need not provide."""
    with contextlib.suppress(OSError, ValueError):
        return _read(path)
    return ""


def _read(path: Path) -> str:
    return path.read_bytes().decode().strip()
