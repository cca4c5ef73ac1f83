"""Tensors on a GPU. These are skipped where there is none."""

import shutil

import pytest

from support.processes import run_script


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no CUDA GPU")
def test_a_run_on_a_gpu_resumes(tmp_path):
    ran = run_script(f"""
        import snugfit, torch
        def run(seed, steps, restore):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(900, 900), torch.nn.Dropout()).cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            state = {{"model": model, "optimizer": optimizer}}
            with snugfit.Snapshots({str(tmp_path)!r}) as snapshots:
                for step in range(snapshots.restore(state, restore) or 0, steps):
                    model(torch.randn(8, 900, device="cuda")).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    snapshots.save(step + 1, state, background=True)
            return model[0].weight
        with snugfit.Runtime():
            print(torch.equal(run(0, 4, None), run(1, 4, 2)))
    """)
    assert ran.stdout == "True\n", ran.stderr
