import os

import pytest

from snugfit.memory.wear.write_limit import WriteLimit, WriteMeter
from snugfit.system.endurance import Endurance, drive_of, endurance_of


def make_disk(root, place, files):
    disk = root / "sys/devices" / place
    for name, text in (files | {"size": "62500000", "part/partition": "1"}).items():
        (disk / name).parent.mkdir(parents=True, exist_ok=True)
        (disk / name).write_text(f"{text}\n")
    return disk / "part"


def mount(root, device):
    number = root.stat().st_dev
    link = root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}"
    link.parent.mkdir(parents=True)
    link.symlink_to(device)


@pytest.mark.parametrize(
    ("place", "files", "kind"),
    [
        ("mmc0/mmcblk0", {"device/type": "SD"}, "SD card"),
        ("mmc0/mmcblk0", {"device/type": "MMC"}, "eMMC"),
        ("pci/nvme0n1", {"queue/rotational": 0}, "SSD"),
        ("ata1/sda", {"queue/rotational": 1}, "hard disk"),
        ("usb2/sda", {"queue/rotational": 1, "removable": 1}, "USB flash drive"),
        ("usb2/sda", {"queue/rotational": 1, "removable": 0}, "drive of unknown kind"),
        ("virtio1/vda", {"queue/rotational": 1}, "virtual drive"),
    ],
)
def test_kinds(tmp_path, place, files, kind):
    mount(tmp_path, make_disk(tmp_path, place, files))
    assert endurance_of(tmp_path, tmp_path) == Endurance(kind, 32 * 10**9)


def test_an_encrypted_card(tmp_path):
    under = tmp_path / "sys/devices/virtual/dm-0/slaves"
    under.mkdir(parents=True)
    (under / "part").symlink_to(make_disk(tmp_path, "mmc0/mmcblk0", {"device/type": "SD"}))
    mount(tmp_path, under.parent)
    assert endurance_of(tmp_path, tmp_path).kind == "SD card"


def test_with_no_sysfs_the_file_systems_size_is_taken(tmp_path):
    endurance = endurance_of(tmp_path, tmp_path)
    assert endurance.kind == "drive of unknown kind"
    assert endurance.size_bytes > 0


def test_auto_lasts_five_years_and_says_what_it_assumes():
    card = Endurance("SD card", 32 * 10**9)
    limit = WriteLimit.of(None, card)
    assert card.life_days(limit.bytes_per_day) == pytest.approx(5 * 365)
    assert "5 years of a 32 GB SD card, assumed to bear 3.2 TB" in str(limit)
    assert limit.describe_wear(10**12).endswith("in 3 days")


def account_of(bytes_per_second):
    return WriteMeter(WriteLimit.of(bytes_per_second * 86_400, Endurance("SSD", 10**12)))


def test_one_burst_is_paid_off_and_steady_excess_is_not():
    account = account_of(100)
    assert not any(account.note_step(size, 1, learning=False) for size in [10_000, *[50] * 20])
    assert any(account.note_step(101, 1, learning=False) for _ in range(5))


def test_learning_that_never_ends_is_held_to_the_limit():
    account = account_of(0)
    assert any(account.note_step(100, 1, learning=True) for _ in range(30))


def test_two_saves_in_a_row_do_not_set_the_pace():
    account = account_of(10**6)
    for _ in range(2):
        account.note_snapshot(10**8)
    assert 0.8e6 < account.allowed_bytes_per_second < 1e6


def test_a_card_keeps_its_account_under_another_name(tmp_path):
    def key(root, name, serial):
        (root := tmp_path / root).mkdir()
        mount(root, make_disk(root, f"mmc0/{name}", {"device/type": "SD", "device/cid": serial}))
        return drive_of(root, root).key

    assert key("a", "mmcblk0", "123") == key("b", "mmcblk1", "123") != key("c", "mmcblk0", "456")
