import shutil

import pytest

from snugfit.integrations.frameworks.pointers import STORE_NAME, read_pointer
from support.processes import ROOT

FILES = "checkpoint-1/model.safetensors", "checkpoint-1/optimizer.pt", "last.ckpt"


@pytest.mark.parametrize("version", [1, 2])
def test_one_checkpoint_and_then_the_whole_folder(snugfit, tmp_path, version):
    run = shutil.copytree(ROOT / f"tests/fixtures/pointers-{version}", tmp_path / "r\x1bun")
    assert "r\\x1bun/last.ckpt, " in snugfit("unpack", run / "last.ckpt").stdout
    assert [bool(read_pointer(run / name)) for name in FILES] == [True, True, False]

    assert snugfit("unpack", run, "--json").fields["unpacked"] == [
        {"file": str(run / name), "file_bytes": (run / name).stat().st_size} for name in FILES[:2]
    ]
    assert not any(read_pointer(run / name) for name in FILES)
    assert "nothing" in snugfit("unpack", run).stdout


def test_what_cannot_be_unpacked_is_named_and_left_alone(snugfit, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/pointers-2", tmp_path / "run")
    result = snugfit("unpack", run / "checkpoint-1", run / "typo")
    assert (result.returncode, "no checkpoint at" in result.stderr) == (6, True)
    shutil.rmtree(run / STORE_NAME)
    result = snugfit("unpack", run / "last.ckpt")
    assert (result.returncode, "move them together" in result.stderr) == (6, True)
    assert all(read_pointer(run / name) for name in FILES)
