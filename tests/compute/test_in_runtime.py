"""A device under the budget, with swapping and recomputing."""

import dataclasses
import itertools
import threading
import warnings

import pytest
import torch
from torch import nn

import snugfit
from snugfit.compute import choosing, engine
from snugfit.compute.opencl.buffers import Route
from snugfit.compute.opencl.driver import DeviceError
from snugfit.compute.probe import list_devices, probe
from snugfit.compute.sharing import Sharing
from snugfit.compute.tuner import Way
from snugfit.memory.manager import Tuning
from snugfit.system.limits import resident_bytes
from snugfit.system.sensors import Sensor
from snugfit.trace.choices import run_with_choices
from snugfit.units import MIB
from support.budgets import digest, kernel_peak_bytes, warm_up
from support.processes import in_child

pytestmark = pytest.mark.usefixtures("opencl")

warnings.filterwarnings("ignore", "Heavy operators are shared|Swapping writes")


@pytest.fixture(scope="module")
def profile(opencl):
    return probe(list_devices()[0])


@pytest.fixture
def probed(profile, monkeypatch):
    """Spares each test the probe."""
    monkeypatch.setattr(engine, "choose", lambda request: profile)


def train(room_mib, compute="opencl@50%", write_limit="unlimited", **tuning):
    warm_up()
    engine.choose(None).open()  # the driver's own memory is not part of the room
    budget_bytes = resident_bytes() + room_mib * MIB
    runtime = snugfit.Runtime(budget_bytes, write_limit=write_limit, compute=compute)
    runtime._tuning = Tuning(**{"cools": False} | tuning)
    with runtime:
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GELU()) for _ in range(10)]
        model = nn.Sequential(*blocks, nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
        images, optimizer = torch.randn(32, 16, 64, 64), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            with runtime.step():
                model(images).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert kernel_peak_bytes() <= budget_bytes
    return digest(*model.parameters()), runtime.stats()


def test_swapping_changes_no_bit_of_a_fixed_share(probed):
    expected, ample = in_child(train, 2000)
    result, stats = train(150, jitter_microseconds=200, recompute=False)
    assert result == expected
    assert stats.swap_written_bytes > 0 == ample.swap_written_bytes
    assert stats.device_ops == ample.device_ops > 0
    assert (stats.exact, stats.device_copied_bytes) == (False, 0)


def test_a_recomputation_uses_the_original_share(probed, monkeypatch):
    """The share changes at every call, in the same way in both runs."""
    shares = itertools.cycle([0.2, 0.0, 0.7, 1.0, 0.45])
    monkeypatch.setattr(Sharing, "_share", lambda *_: next(shares))
    expected, ample = in_child(train, 2000, "opencl")
    result, stats = train(150, "opencl", write_limit=0)
    assert stats.device_ops > ample.device_ops
    assert result == expected


def test_a_recomputation_on_the_fault_servers_thread_keeps_its_share_by_copying(probed):
    x, choices, results = torch.randn(400, 400), {}, []

    def multiply():
        results.append(digest(run_with_choices(choices, lambda: x @ x)))

    with snugfit.Runtime(compute="opencl@50%") as runtime:
        multiply()
        thread = threading.Thread(target=multiply)
        thread.start()
        thread.join()
    assert results[0] == results[1]
    assert runtime.stats().device_ops == 2
    assert runtime.stats().device_copied_bytes > 0


def test_copies_count_against_the_budget(profile, monkeypatch):
    copying = dataclasses.replace(profile, route=Route.COPY)
    monkeypatch.setattr(engine, "choose", lambda request: copying)
    _, stats = train(150, "opencl@100%", recompute=False)
    assert stats.device_copied_bytes > 1000 * MIB
    assert "copied" in stats.device


def test_copies_that_cannot_fit_leave_the_operator_to_the_cpu(profile, monkeypatch):
    copying = dataclasses.replace(profile, route=Route.COPY)
    monkeypatch.setattr(engine, "choose", lambda request: copying)
    warm_up()
    copying.open()
    with snugfit.Runtime(resident_bytes() + 200 * MIB, compute="opencl@100%") as runtime:
        tall = torch.ones(2**19, 64)
        assert (tall.T @ tall)[0, 0] == 2**19
    assert (runtime.stats().device_ops, runtime.stats().overrun_bytes) == (0, 0)
    assert runtime.stats().swap_written_bytes == 0


def test_a_driver_that_does_not_fit_is_not_loaded(probed, profile):
    warm_up()
    runtime = snugfit.Runtime(resident_bytes() + profile.driver_bytes // 2, compute="opencl")
    with pytest.warns(snugfit.SnugfitWarning, match="no room for its driver"), runtime:
        torch.ones(400, 400) @ torch.ones(400, 400)
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes


def test_the_driver_is_inside_the_budget(probed, profile):
    warm_up()
    budget_bytes = resident_bytes() + profile.driver_bytes + 80 * MIB
    state = [torch.ones(MIB) for _ in range(profile.driver_bytes // (4 * MIB))]
    with snugfit.Runtime(budget_bytes, write_limit="unlimited", compute="opencl@50%") as runtime:
        state += [torch.ones(1024, 1024) @ part.view(1024, 1024) for part in state[:8]]
    assert runtime.stats().device_ops == 8
    assert kernel_peak_bytes() <= budget_bytes


def test_operands_are_pinned_even_while_nothing_is_traced(probed, monkeypatch):
    x, pinned, mm = torch.ones(400, 400), [], torch.mm

    def spy(*args, out):
        pinned.append(runtime._manager._core.is_in_operator())
        mm(*args, out=out)

    monkeypatch.setattr(torch, "mm", spy)
    with snugfit.Runtime("8GiB", compute="opencl@50%") as runtime:
        for _ in range(2):
            with runtime.step():
                x @ x
        assert runtime._manager._ample
        assert not runtime._manager._core.is_in_operator()
    assert pinned == [1, 1]


def test_other_threads_and_forks_stay_on_the_cpu(probed):
    torch.set_num_threads(1)
    x, results = torch.ones(400, 400), []
    with snugfit.Runtime(compute="opencl@50%") as runtime:
        with pytest.warns(snugfit.SnugfitWarning, match="last bits") as caught:
            results += x @ x, x @ x
        thread = threading.Thread(target=lambda: results.append(x @ x))
        thread.start()
        thread.join()
        assert in_child(lambda: (x @ x).min().item()) == 400
    assert [result.min() for result in results] == [400] * 3
    assert (runtime.stats().device_ops, len(caught)) == (2, 1)

    def start_again():
        with (
            pytest.warns(snugfit.SnugfitWarning, match="forked"),
            snugfit.Runtime(compute="opencl"),
        ):
            pass

    in_child(start_again)


def test_auto_never_takes_a_cpu_device_and_says_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with snugfit.Runtime(compute="auto") as runtime:
            torch.ones(400, 400) @ torch.ones(400, 400)
    assert (runtime.stats().device, runtime.stats().exact) == ("", True)


def test_which_device_is_chosen(profile, monkeypatch):
    def probe(device):
        if "broken" in device.name:
            raise DeviceError("it computes wrong results")
        kernels = dataclasses.replace(profile.kernels, flops_per_second=len(device.name))
        return dataclasses.replace(profile, identity=device, kernels=kernels)

    def chosen(compute, optimize="speed"):
        return choosing.choose(choosing.parse_request(compute, optimize)).identity.name

    kinds = {"a very fast CPU": "cpu", "broken GPU": "gpu", "Mali": "gpu", "Intel HD": "gpu"}
    devices = [dataclasses.replace(profile.identity, name=n, kind=k) for n, k in kinds.items()]
    speedups = {"Mali": 1.3, "Intel HD": 1.0}
    monkeypatch.setattr(choosing, "list_devices", lambda: devices)
    monkeypatch.setattr(choosing, "probe", probe)
    monkeypatch.setattr(choosing, "measure_speedup", lambda p: speedups[p.identity.name])
    assert [chosen("opencl"), chosen("opencl:cpu")] == ["Intel HD", "a very fast CPU"]
    assert [chosen("auto"), chosen("auto", "energy")] == ["Mali", "Intel HD"]
    with pytest.raises(DeviceError, match="There is 'a very fast CPU'"):
        chosen("opencl:Adreno")
    with pytest.raises(DeviceError, match="'broken GPU' failed the probe: it computes wrong"):
        chosen("opencl:broken")


class CountingMeter:
    """A step costs 10 J, less what the device saves by doing all of it."""

    sensor = Sensor("test", "the machine", period_seconds=0)
    total = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def joules(self):
        return self.total


def test_tuning_for_energy_takes_the_frugal_way_and_outlives_its_sensor(probed, monkeypatch):
    meter, x = CountingMeter(), torch.ones(300, 300)
    monkeypatch.setattr(engine, "open_meter", lambda: meter)
    with snugfit.Runtime(compute="opencl", optimize="energy") as runtime:
        sharing = runtime._compute.sharing
        for _ in range(20):
            with runtime.step():
                before = sharing.device_flops
                x @ x
                meter.total += 10 - 6 * (sharing.device_flops - before) / (2 * 300**3)
        assert sharing.energy_tuner.way is Way.DEVICE
        assert runtime.stats().joules_per_step == pytest.approx(meter.total / 20)
        assert meter.total < 5.5 * 20
        with pytest.warns(snugfit.SnugfitWarning, match="stopped measuring"), runtime.step():
            meter.total = None
    assert runtime.stats().joules is None
    assert "energy   unavailable" in str(runtime.stats())


def test_tuning_for_energy_with_no_sensor_says_so(probed, monkeypatch):
    monkeypatch.setattr(engine, "open_meter", lambda: None)
    with (
        pytest.warns(snugfit.SnugfitWarning, match="tuned for speed"),
        snugfit.Runtime(compute="opencl", optimize="energy"),
    ):
        pass
