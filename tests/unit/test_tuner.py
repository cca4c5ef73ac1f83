"""The tuner, on a simulated machine."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.compute.choosing import Request, parse_request
from snugfit.compute.tuner import Timing, Tuner
from snugfit.errors import SnugfitError


def run(tuner, calls, cpu_seconds, device_seconds, contention=1.0, can_split=True, seed=0):
    """Each side alone takes so many seconds. Returns the mean time, and the commonest share."""
    rng, walls, shares = random.Random(seed), [], []
    for _ in range(calls):
        share = tuner.share("shape", can_split=can_split)
        slowdown = contention if 0 < share < 1 else 1
        cpu = (1 - share) * cpu_seconds * slowdown * rng.uniform(1, 1.04)
        device = share * device_seconds * slowdown * rng.uniform(1, 1.04)
        tuner.learn("shape", Timing(share, max(cpu, device), cpu, device))
        walls.append(max(cpu, device) / 1.02)
        shares.append(share)
    return sum(walls) / calls, sorted(shares)[calls // 2]


@settings(max_examples=25)
@given(st.floats(-2, 2), st.floats(1, 3), st.integers(0, 99))
def test_it_settles_near_the_best_way(exponent, contention, seed):
    tuner, device_seconds = Tuner(), 10**exponent
    run(tuner, 10, 1, device_seconds, contention, seed=seed)
    seconds, _ = run(tuner, 500, 1, device_seconds, contention, seed=seed)
    assert seconds <= 1.07 * min(1, device_seconds, contention / (1 + 1 / device_seconds))


@pytest.mark.parametrize(("device_seconds", "contention"), [(1, 1), (3, 1), (9, 1), (1, 2.6)])
def test_it_has_settled_after_three_calls(device_seconds, contention):
    tuner = Tuner()
    run(tuner, 3, 1, device_seconds, contention)
    seconds, _ = run(tuner, 3, 1, device_seconds, contention)
    assert seconds <= 1.04 * min(1, contention / (1 + 1 / device_seconds))


def test_a_device_that_does_not_help_costs_little_and_gets_nothing():
    tuner = Tuner()
    run(tuner, 10, 1, 1, contention=2.6)
    seconds, share = run(tuner, 1000, 1, 1, contention=2.6)
    assert (share, seconds < 1.015) == (0, True)


def test_a_slow_first_call_on_the_cpu_is_soon_forgotten():
    tuner = Tuner()
    run(tuner, 2, 3, 3, contention=2.4)
    run(tuner, 6, 1, 1, contention=2.4)
    assert run(tuner, 20, 1, 1, contention=2.4)[1] == 0


def test_noise_seldom_passes_for_a_gain():
    """Sharing is a tenth slower, and each call is off by a fifth."""
    rng, tuner, shared = random.Random(0), Tuner(), []
    for call in range(3000):
        shared.append(bool(share := tuner.share(call % 30, can_split=True)))
        seconds = rng.lognormvariate(0, 0.2) * (1.1 if share else 1)
        tuner.learn(call % 30, Timing(share, seconds, seconds, seconds))
    assert sum(shared[300:]) < 0.2 * len(shared)


def test_a_machine_that_speeds_up_during_the_trials_is_not_taken_for_the_devices_gain():
    tuner = Tuner()
    for call in range(3):
        seconds = 0.9**call
        run(tuner, 1, seconds, 1.05 * seconds, contention=2.2)
    assert run(tuner, 9, seconds, 1.05 * seconds, contention=2.2)[1] == 0


@pytest.mark.parametrize(("device_seconds", "share"), [(0.5, 1), (2, 0)])
def test_what_cannot_be_split_goes_to_the_faster_side(device_seconds, share):
    assert run(Tuner(), 50, 1, device_seconds, can_split=False)[1] == share


def test_a_share_that_cannot_be_had_is_given_up():
    tuner, shares = Tuner(), []
    for _ in range(50):
        shares.append(share := tuner.share("shape", can_split=True))
        tuner.note_refusal("shape", share, 1) if share else tuner.learn("shape", Timing(0, 1, 0, 0))
    assert not any(shares[5:])


def test_it_follows_heat_and_load():
    tuner = Tuner()
    assert run(tuner, 30, 1, 1)[1] == pytest.approx(0.5, abs=0.02)
    assert run(tuner, 50, 1, 3)[1] == pytest.approx(0.25, abs=0.02)
    assert run(tuner, 30, 1, 3, contention=3)[1] == 0
    assert run(tuner, 600, 1, 1)[1] == pytest.approx(0.5, abs=0.02)
    assert run(tuner, 30, 20, 1, contention=1.3)[1] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" CPU ", Request("cpu")),
        ("opencl", Request("opencl")),
        ("opencl@0%", Request("opencl", "", 0)),
        ("opencl:Mali-G610 @ 37.5%", Request("opencl", "Mali-G610", 0.375)),
        ("opencl:Core i5 @ 2.60GHz", Request("opencl", "Core i5 @ 2.60GHz")),
    ],
)
def test_requests(text, expected):
    assert parse_request(text, "speed") == expected


@pytest.mark.parametrize(
    "compute",
    ["gpu", "", None, "opencl:", "opencl@40", "auto@40%", "opencl@101%", "opencl:x@-1%", b"cpu"],
)
def test_a_bad_request_is_named(compute):
    with pytest.raises(SnugfitError, match=r"compute is|share is"):
        parse_request(compute, "speed")


def test_a_bad_goal_is_named():
    with pytest.raises(SnugfitError, match="optimize is 'power'"):
        parse_request("cpu", "power")
