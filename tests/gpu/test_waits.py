"""Every wait in the backend is needed: without any one of them, this workout goes wrong."""

import ast
from pathlib import Path

import pytest
import torch

import snugfit.memory.cuda
from snugfit.torch_internals import bare_kernels
from support.processes import in_child

WAITS = [
    (path.name, node.lineno)
    for path in sorted(Path(snugfit.memory.cuda.__file__).parent.glob("*.py"))
    if path.name != "device.py"  # which the stand-in replaces
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("wait_event", "synchronize")
]


def workout(card, skipped_wait, seconds=0.004):
    """The copies are slow, and the host never finds one finished."""
    gpu = card.open(total_mib=128, delays=(seconds, 2 * seconds), lag=1)
    gpu.skipped_wait = skipped_wait
    with card.runtime(48, host_mib=64) as runtime:
        with runtime.step():  # it is recorded and timed, while the host has room for a trace
            lent = card.pattern(2)
        card.push_out(runtime, lent)
        host, stream = gpu.pinned(4), gpu.new_stream()
        lent.data_ptr()
        with bare_kernels():  # as a library would, on a stream of its own
            gpu.copy(stream, host, lent[:1].view(torch.uint8))
        gpu.mark(stream).synchronize()
        assert host.view(torch.float32) == card.pattern(2)[0]
        del lent

        # Straight on to the drive, so that no other wait can stand in for this one's.
        vtensors, demoted = runtime._gpu.vtensors, card.pattern(2, seed=9)
        vtensors.take_out([block := vtensors.ledger.find(demoted.untyped_storage())])
        assert not any(piece.on_drive for piece in block.pieces)
        with bare_kernels():
            vtensors._demote(block, 0)
        assert torch.equal(demoted, card.pattern(2, seed=9))
        del demoted

        written_bytes = runtime.stats().swap_written_bytes
        frozen = [card.pattern(seed=seed) for seed in range(4)]
        with runtime.step():  # these push the others from the pool to the drive
            changing = [card.pattern(seed=seed) for seed in range(4, 7)]
        assert runtime.stats().swap_written_bytes > written_bytes
        for seed, tensor in enumerate(frozen + changing):
            assert torch.equal(tensor, card.pattern(seed=seed))


def ever_slower_workouts(card, skipped_wait):
    """A busy host can be slower than the copies, and so keep their order by chance."""
    for seconds in (0.004, 0.03, 0.2):
        in_child(workout, card, skipped_wait, seconds)


def test_with_every_wait(stand_in_card):
    assert len(WAITS) >= 8
    workout(stand_in_card, None)


@pytest.mark.parametrize("wait", WAITS, ids=lambda wait: f"{wait[0]}:{wait[1]}")
def test_without_one(stand_in_card, wait):
    with pytest.raises(pytest.fail.Exception, match=r"torch\.equal|host\.view|must be completed"):
        ever_slower_workouts(stand_in_card, wait)
