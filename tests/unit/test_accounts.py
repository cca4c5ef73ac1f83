"""The arithmetic of a drive's account, and which folders share one."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.system.credit import Account, Balance
from snugfit.system.endurance import Drive, Endurance
from snugfit.units import SECONDS_PER_DAY

CARD = Drive("card", Endurance("SD card", 32 * 10**9))


def test_it_holds_one_percent_and_refills_in_five_years():
    account = Account(CARD)
    assert account.balance().credit_bytes == account.capacity_bytes == 32e9
    empty = Balance(0, 0, 0)
    later = empty.refilled(SECONDS_PER_DAY, account.capacity_bytes, account.bytes_per_day)
    assert later.credit_bytes * 5 * 365 == pytest.approx(3.2e12)


@given(st.lists(st.tuples(st.floats(0, 100 * SECONDS_PER_DAY), st.floats(0, 1)), max_size=30))
def test_no_clock_earns_more_than_the_time_that_has_passed(events):
    balance, latest = Balance(1000, 0, 0), 0
    for now, share in events:
        balance, latest = balance.refilled(now, 1000, 10), max(latest, now)
        assert balance.credit_bytes <= 1000
        balance = balance.charged(balance.credit_bytes * share)
    assert balance.written_bytes <= (1000 + 10 * latest / SECONDS_PER_DAY) * (1 + 1e-9)


def test_a_date_far_ahead_does_not_stop_the_refill():
    today = time.time()
    balance = Balance(0, 0, today + 1000 * SECONDS_PER_DAY).refilled(today, 1000, 10)
    assert balance.refilled(today + SECONDS_PER_DAY, 1000, 10).credit_bytes == pytest.approx(10)


def test_credit_beyond_the_capacity_stays_until_it_is_used():
    Account(CARD).allow(10**12)
    (account := Account(CARD)).charge(10**9)
    assert account.balance().credit_bytes == Account(CARD).balance().credit_bytes == 999 * 10**9


def test_small_charges_do_not_each_write_the_file():
    account = Account(CARD)
    for _ in range(100):
        account.charge(1000)
    assert not account.path.exists()
    assert account.balance().written_bytes == 100_000
    account.save()
    assert Account(CARD).balance().written_bytes == 100_000


def test_a_stopped_holder_of_the_lock_holds_nothing_up():
    holder, other = Account(CARD), Account(CARD)
    assert holder.is_shared
    with holder._exclusive():
        other.charge(10**9)
    assert other.balance().written_bytes == 10**9
    other.save()
    assert holder.balance().written_bytes == 10**9


def test_without_a_state_folder_a_process_keeps_its_own_account(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    account = Account(CARD)
    account.charge(33 * 10**9)
    assert account.balance().credit_bytes == pytest.approx(-1e9, rel=0.01)
