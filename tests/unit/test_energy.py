import errno
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.system import sensors
from snugfit.system.energy import Meter, open_meter
from snugfit.system.sensors import Sensor, find_sensors
from support.processes import in_child

RANGE_MICROJOULES = 262_143_328_850
PMIC_OUTPUT = """\
   3V3_SYS_A current(1)=0.10000000A
  VDD_CORE_A current(7)=5.00000000A
   3V3_SYS_V volt(9)=3.30000000V
  VDD_CORE_V volt(15)=0.90000000V
     EXT5V_V volt(24)=5.10000000V
      BATT_V volt(25)=0.00000000V
"""


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    return folder


def make_zone(root, place="intel-rapl:0", name="package-0", microjoules=10**9):
    folder = root / "sys/class/powercap" / place
    return write(folder, name=name, energy_uj=microjoules, max_energy_range_uj=RANGE_MICROJOULES)


def make_hwmon(root, chip, rail_watts, name="ina3221"):
    folder = write(root / f"sys/class/hwmon/hwmon{chip}", name=name, in7_label="sum")
    for n, (rail, watts) in enumerate(rail_watts.items(), start=1):
        files = {f"in{n}_label": rail, f"in{n}_input": 5000, f"curr{n}_input": 200 * watts}
        write(folder, **files)
    return folder


def make_iio(root, chip, rail_watts):
    folder = root / f"sys/bus/i2c/drivers/ina3221x/1-004{chip}/iio:device{chip}"
    for n, (rail, watts) in enumerate(rail_watts.items()):
        write(folder, **{f"rail_name_{n}": rail, f"in_power{n}_input": 1000 * watts})
    return folder


def make_supply(root, name="BAT0", **files):
    files = {"type": "Battery", "status": "Discharging"} | files
    return write(root / "sys/class/power_supply" / name, **files)


def make_pi(root, script=f"printf '{PMIC_OUTPUT}'", chip="bcm2712"):
    write(root / "sys/firmware/devicetree/base", compatible=f"raspberrypi,board\0brcm,{chip}\0")
    text = f'#!/bin/sh\n[ "$*" = pmic_read_adc ] || exit 2\n{script}'
    command = write(root / "usr/bin", vcgencmd=text) / "vcgencmd"
    command.chmod(0o755)
    return command


def deny(monkeypatch, prefix):
    """File modes do not stop root."""
    read_bytes = Path.read_bytes

    def guarded(path):
        if path.name.startswith(prefix):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", guarded)


class SteppedMeter(Meter):
    """Time passes, and samples are taken, only when the test says."""

    def __init__(self, sensor):
        self.seconds = 0.0
        super().__init__(replace(sensor, period_seconds=3600), lambda: self.seconds)

    def step(self, seconds=1):
        self.seconds += seconds
        self._sample(self._stop)
        return self.joules()


def meter_of(root):
    return SteppedMeter(open_meter(root).sensor)


def only_sensor(root):
    (sensor,) = find_sensors(root)
    return sensor


def test_no_sensors(tmp_path):
    make_hwmon(tmp_path, 0, {"VDD_IN": 5}, name="nct6775")
    make_pi(tmp_path, chip="bcm2711")
    make_supply(tmp_path, present=0)
    assert find_sensors(tmp_path) == []
    assert open_meter(tmp_path) is None


def test_the_best_usable_sensor_is_opened(tmp_path, monkeypatch):
    make_zone(tmp_path)
    make_supply(tmp_path, power_now=10**7)
    assert open_meter(tmp_path).sensor.name == "RAPL package-0"
    deny(monkeypatch, "energy_uj")
    assert open_meter(tmp_path).sensor.name == "battery BAT0"
    rapl = find_sensors(tmp_path)[0]
    assert "Run as root" in rapl.problem
    with Meter(rapl) as meter:
        assert meter.joules() is None


def test_no_zone_is_counted_twice(tmp_path):
    zones = {
        "intel-rapl:0": ("package-0", 10),
        "intel-rapl:0:0": ("core", 7),
        "intel-rapl:0:1": ("dram", 2),
        "intel-rapl:1": ("package-1", 20),
        "intel-rapl:2": ("psys", 50),
        "intel-rapl-mmio:0": ("package-0", 10),
    }
    for place, (name, _) in zones.items():
        make_zone(tmp_path, place, name, 0)
    platform, packages = find_sensors(tmp_path)
    assert (platform.name, packages.name) == ("RAPL psys", "RAPL package-0 + package-1")
    with SteppedMeter(platform) as whole, SteppedMeter(packages) as part:
        for place, (name, joules) in zones.items():
            make_zone(tmp_path, place, name, joules * 10**6)
        assert (whole.step(), part.step()) == (50, 30)


@settings(max_examples=25)
@given(
    short_of_wrap=st.integers(1, 10**9),
    steps=st.lists(st.tuples(st.integers(1, 10**11), st.booleans()), min_size=1, max_size=8),
)
def test_wraps_lose_nothing(tmp_path, short_of_wrap, steps):
    start = RANGE_MICROJOULES - short_of_wrap
    zone, total = make_zone(tmp_path, microjoules=start), 0
    with meter_of(tmp_path) as meter:
        for microjoules, ask_first in steps:
            total += microjoules
            meter.seconds += 60
            write(zone, energy_uj=(start + total) % RANGE_MICROJOULES)
            if ask_first:
                assert meter.joules() == pytest.approx(total / 1e6, rel=1e-12)
            assert meter.step(0) == pytest.approx(total / 1e6, rel=1e-12)


@pytest.mark.parametrize(
    ("microjoules", "seconds"),
    [(5, 1), (10**11, 1), (2 * 10**9, 3600), (10**9, 6)],
    ids=["reset", "jump", "time for a whole wrap", "standing still"],
)
def test_a_counter_that_cannot_be_accounted_for(tmp_path, microjoules, seconds):
    zone = make_zone(tmp_path)
    with meter_of(tmp_path) as meter:
        write(zone, energy_uj=microjoules)
        assert meter.step(seconds) is None


def test_a_counter_that_never_moved_has_no_total(tmp_path):
    make_zone(tmp_path)
    with meter_of(tmp_path) as meter:
        meter.step()
    assert meter.joules() is None


@pytest.mark.parametrize("garbage", [None, b"", b"nan", b"\xff\xfe", b"9" * 400])
@pytest.mark.parametrize(
    "make",
    [
        lambda root: make_zone(root) / "energy_uj",
        lambda root: make_hwmon(root, 0, {"VDD_IN": 5}) / "curr1_input",
        lambda root: make_supply(root, power_now=10**7) / "power_now",
        lambda root: make_supply(root, power_now=10**7) / "status",
    ],
)
def test_one_bad_reading_ends_the_total_for_good(tmp_path, make, garbage):
    path = make(tmp_path)
    good = path.read_bytes()
    with meter_of(tmp_path) as meter:
        assert meter.step() is not None
        path.unlink() if garbage is None else path.write_bytes(garbage)
        assert meter.step() is None
        assert only_sensor(tmp_path).problem
        path.write_bytes(good)
        assert meter.step() is None
    assert meter.joules() is None


@pytest.mark.parametrize("make", [make_hwmon, make_iio])
@pytest.mark.parametrize(
    ("chips", "watts"),
    [
        ([{"VDD_IN": 7, "VDD_CPU_GPU_CV": 3, "VDD_SOC": 2}], 7),
        ([{"POM_5V_IN": 4, "POM_5V_GPU": 1, "POM_5V_CPU": 2}], 4),
        ([{"VDD_SYS_GPU": 1, "VDD_SYS_SOC": 2}, {"VDD_IN": 9, "VDD_SYS_CPU": 3}], 9),
        ([{"VDD_GPU_SOC": 8, "VDD_CPU_CV": 4, "VIN_SYS_5V0": 5}, {"VDDQ_VDD2_1V8AO": 2}], 17),
        ([{"GPU": 1, "CPU": 2, "SOC": 3}, {"CV": 0, "VDDRQ": 5, "SYS5V": 6}], 17),
    ],
)
def test_no_rail_is_added_to_the_one_that_feeds_it(tmp_path, make, chips, watts):
    for chip, rail_watts in enumerate(chips):
        make(tmp_path, chip, rail_watts)
    assert only_sensor(tmp_path).read_watts() == pytest.approx(watts)


def test_unknown_rails_are_not_added_up(tmp_path):
    make_hwmon(tmp_path, 0, {"MAIN": 5, "CPU": 2})
    assert "MAIN, CPU" in only_sensor(tmp_path).problem


@pytest.mark.parametrize("prefix", ["rail_name", "in_power"])
def test_rails_that_need_root(tmp_path, monkeypatch, prefix):
    make_iio(tmp_path, 0, {"POM_5V_IN": 4})
    deny(monkeypatch, prefix)
    assert "Run as root" in only_sensor(tmp_path).problem


def test_the_pis_rails_are_added_up_and_asking_starts_no_process(tmp_path):
    command = make_pi(tmp_path)
    with meter_of(tmp_path) as meter:
        assert meter.step() == pytest.approx(4.83)
        command.unlink()
        meter.seconds += 1
        assert meter.joules() == pytest.approx(2 * 4.83)
    assert meter.joules() == pytest.approx(2 * 4.83)
    assert "Install" in only_sensor(tmp_path).problem


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo cannot open /dev/vcio; exit 255", "group 'video'"),
        ("echo error=1", "not a reading"),
        ("true", "left out"),
        (f"printf '{PMIC_OUTPUT}' | head -n 3", "left out"),
    ],
)
def test_vcgencmd_failing(tmp_path, script, problem):
    make_pi(tmp_path, script)
    assert problem in only_sensor(tmp_path).problem


def test_vcgencmd_hanging(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "COMMAND_TIMEOUT_SECONDS", 0.02)
    make_pi(tmp_path, "exec sleep 60")
    assert "no answer" in only_sensor(tmp_path).problem


@pytest.mark.parametrize("sign", [1, -1])
def test_a_batterys_sign_is_ignored(tmp_path, sign):
    make_supply(tmp_path, voltage_now=12 * 10**6, current_now=sign * 500_000)
    make_supply(tmp_path, "BAT1", power_now=sign * 10**6)
    assert only_sensor(tmp_path).read_watts() == pytest.approx(7)


def test_a_resting_battery_and_a_mouse_are_left_out(tmp_path):
    make_supply(tmp_path, "hidpp_battery_0", scope="Device", power_now=10**6, online=1)
    assert find_sensors(tmp_path) == []
    make_supply(tmp_path, power_now=8 * 10**6)
    make_supply(tmp_path, "BAT1", status="Not charging", power_now=10**6)
    make_supply(tmp_path, "AC", type="Mains", online=0)
    assert only_sensor(tmp_path).read_watts() == pytest.approx(8)


@pytest.mark.parametrize(
    "change",
    [{"status": "Charging"}, {"status": "Full"}, {"name": "charger", "type": "USB", "online": 1}],
)
def test_a_battery_measures_only_when_it_alone_feeds_the_machine(tmp_path, change):
    make_supply(tmp_path, power_now=10**7)
    with meter_of(tmp_path) as meter:
        assert meter.step() == pytest.approx(10)
        make_supply(tmp_path, **change)
        assert meter.step() is None
    assert "Unplug" in only_sensor(tmp_path).problem


def test_a_battery_that_shows_no_drain(tmp_path):
    make_supply(tmp_path, power_now=0)
    assert "0 W" in only_sensor(tmp_path).problem


def test_watts_are_integrated_from_each_entry_to_its_exit(tmp_path):
    battery = make_supply(tmp_path, power_now=10**7)
    meter = meter_of(tmp_path)
    assert meter.joules() is None
    with meter:
        write(battery, power_now=2 * 10**7)
        assert meter.step(2) == pytest.approx(20)
        meter.seconds += 0.5
    meter.seconds += 100
    assert meter.joules() == pytest.approx(30)
    with meter:
        assert meter.step() == pytest.approx(20)


@pytest.mark.parametrize("sampled", [True, False])
def test_a_gap_in_watts(sampled):
    with SteppedMeter(Sensor("gauge", "", gauge=lambda: 5.0)) as meter:
        meter.seconds += 60
        assert (meter.step(0) if sampled else meter.joules()) is None


def test_a_daemon_thread_samples_until_exit():
    readers, sampled = set(), threading.Event()

    def gauge():
        readers.add(threading.current_thread())
        if len(readers) > 1:
            sampled.set()
        return 5.0

    started = time.monotonic()
    with Meter(Sensor("gauge", "", gauge=gauge, period_seconds=0.001)) as meter:
        assert sampled.wait(5)
    assert 0 < meter.joules() <= 5 * (time.monotonic() - started)
    (sampler,) = readers - {threading.current_thread()}
    assert sampler.daemon
    assert not sampler.is_alive()


def test_a_forked_child_neither_measures_nor_waits():
    def ask_and_leave():
        during = meter.joules()
        meter.__exit__(None, None, None)
        return during, meter.joules()

    with SteppedMeter(Sensor("gauge", "", gauge=lambda: 5.0)) as meter:
        assert meter.step() == 5
        with meter._stop._cond:  # as if the sampler held it at the fork
            assert in_child(ask_and_leave) == (None, None)
        assert meter.step() == 10
