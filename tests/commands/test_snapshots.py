import shutil
import sys

import pytest

from support.fixtures import FORMAT_1, FORMAT_2
from support.processes import run_script
from support.states import file_of, flip

# It fails if the command imports torch.
WITHOUT_TORCH = (
    *(sys.executable, "-c"),
    "import sys; sys.modules['torch'] = None; from snugfit.cli import main; main()",
)


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "snapshots")


def test_list(snugfit, store):
    fields = snugfit("snapshots", "list", store, "--json", program=WITHOUT_TORCH).fields
    assert [(s["step"], s["pinned"]) for s in fields["snapshots"]] == [(10, True), (30, False)]
    assert fields["snapshots"][1]["written_bytes"] == file_of(store, 30).stat().st_size
    assert fields["totals"]["raw_bytes"] == 4 * fields["snapshots"][0]["raw_bytes"]
    factor = fields["totals"]["raw_bytes"] / fields["totals"]["written_bytes"]
    assert f"{factor:.1f}x that with full" in snugfit("snapshots", "list", store).stdout
    assert f"Did you mean {store}?" in snugfit("snapshots", "list", store.parent).stderr


def test_verify(snugfit, store):
    assert snugfit("snapshots", "verify", store, program=WITHOUT_TORCH).returncode == 0
    flip(file_of(store, 30), 10)
    result = snugfit("snapshots", "verify", store, "--json", program=WITHOUT_TORCH)
    assert result.returncode == 1
    assert [bool(s["problem"]) for s in result.fields["snapshots"]] == [False, True]


def test_verify_reports_what_parity_repairs_and_mends_it(snugfit, tmp_path):
    store = shutil.copytree(FORMAT_2, tmp_path / "snapshots")
    flip(damaged := file_of(store, 10), 5000)
    result = snugfit("snapshots", "verify", store)
    assert result.returncode == 1
    assert f"DAMAGED: {damaged.name}, from byte 4096" in result.stdout
    assert result.stdout.count("whole") == 2
    result = snugfit("snapshots", "verify", store, "--mend", "--json", program=WITHOUT_TORCH)
    assert (result.returncode, result.fields["mended"]) == (0, [damaged.name])
    assert damaged.read_bytes() == (FORMAT_2 / damaged.name).read_bytes()


def test_export(snugfit, store, tmp_path):
    def export(name, *options, **more):
        return snugfit("snapshots", "export", store, tmp_path / name, *options, **more)

    assert export("all.safetensors", program=WITHOUT_TORCH).returncode == 0
    assert export("layer.pt", "--step", 10, "--key", "layer").returncode == 0
    assert "--force" in export("layer.pt").stderr
    assert "it has: weights, half" in export("other.pt", "--key", "model").stderr
    assert "cannot be written" in export("nowhere/other.pt").stderr
    checked = run_script(f"""
        import torch, safetensors.torch
        from support.fixtures import format_1_state
        from support.states import bits
        layer = torch.load({str(tmp_path / "layer.pt")!r}, weights_only=True)
        assert bits(layer) == bits(format_1_state(10)["layer"])
        state = format_1_state(30)
        del state["plain"]
        state["layer.kernel"] = state.pop("layer")["kernel"]
        state["counts"] = torch.from_numpy(state["counts"])
        tensors = safetensors.torch.load_file({str(tmp_path / "all.safetensors")!r})
        assert bits(sorted(tensors.items())) == bits(sorted(state.items()))
    """)
    assert checked.returncode == 0, checked.stderr


def test_prune(snugfit, store):
    def prune(*options):
        return snugfit("snapshots", "prune", store, *options, "--json").fields

    assert prune("--keep", 1)["removed_steps"] == []
    assert "no pinned snapshot of step 30" in prune("--unpin", 30)["error"]
    assert prune("--keep", 1, "--unpin", 10)["removed_steps"] == [10]
    assert snugfit("snapshots", "verify", store, "--json").fields["whole"]


def test_a_frameworks_folder_leads_to_its_store(snugfit, store):
    moved = store.rename(store.with_name("_snugfit-snapshots"))
    assert f"Did you mean {moved}?" in snugfit("snapshots", "list", store.parent).stderr
    assert "Checkpoints point to" in snugfit("snapshots", "prune", moved, "--keep", 1).stderr
