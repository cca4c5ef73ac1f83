"""Single operators on torch, on the OpenCL device and on both. Each side has one thread."""

import json
import subprocess
import sys
import time

from benchmarks.contender import take_one_core_each, tune_malloc

_SETTLING_CALLS = 10


def kernel_seconds(turns: int) -> list[dict]:
    """One record for each operator, with the seconds of each way in each turn."""
    command = [sys.executable, "-m", __name__, str(turns)]
    return json.loads(subprocess.check_output(command))


def _operators():
    """Each one's name, function and flops."""
    import torch

    inputs, weight, outputs = (
        torch.randn(1024, 768),
        torch.randn(3072, 768),
        torch.randn(1024, 3072),
    )
    flops = 2 * 1024 * 768 * 3072
    yield "linear, forward", lambda: inputs @ weight.T, flops
    yield "linear, input gradient", lambda: outputs @ weight, flops
    yield "linear, weight gradient", lambda: outputs.T @ inputs, flops

    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    for form, channels, side in (
        (torch.contiguous_format, 64, 56),
        (torch.contiguous_format, 256, 14),
        (torch.channels_last, 64, 56),
    ):
        images, gradient, filters = (
            torch.randn(shape).contiguous(memory_format=form)
            for shape in (*[(32, channels, side, side)] * 2, (channels, channels, 3, 3))
        )
        name = f"3 x 3, {channels} x {side} x {side}" + ", channels last" * (images.stride(1) == 1)
        flops = 2 * images.numel() * channels * 9

        def forward(images=images, filters=filters):
            torch.ops.aten.convolution(images, filters, None, *settings)

        yield f"{name}, forward", forward, flops
        for index, part in enumerate(("input", "weight")):

            def backward(operands=(gradient, images, filters), index=index):
                wanted = [index == 0, index == 1, False]
                torch.ops.aten.convolution_backward(*operands, None, *settings, wanted)

            yield f"{name}, {part} gradient", backward, flops


def _measure(turns: int) -> list[dict]:
    from snugfit.compute.choosing import Request, choose
    from snugfit.compute.sharing import Sharing, Unmanaged

    device, records = choose(Request("opencl")).open(), []
    for name, operator, flops in _operators():
        ways = {"device": Sharing(device, Unmanaged(), 1), "together": Sharing(device, Unmanaged())}
        seconds = {way: [] for way in ("torch", *ways)}
        for _ in range(_SETTLING_CALLS + turns):
            seconds["torch"].append(_time(operator))
            for way, sharing in ways.items():
                with sharing.running():
                    seconds[way].append(_time(operator))
        steady = {way: times[_SETTLING_CALLS:] for way, times in seconds.items()}
        copied_bytes = sum(sharing.moved_bytes for sharing in ways.values())
        records.append({"label": name, "flops": flops, "copied_bytes": copied_bytes} | steady)
    return records


def _time(operator) -> float:
    started = time.perf_counter()
    operator()
    return time.perf_counter() - started


if __name__ == "__main__":
    take_one_core_each()
    tune_malloc()
    print(json.dumps(_measure(int(sys.argv[1]))))
