"""Unmodified scripts under a budget. The oracle is the same script with plain PyTorch."""

import contextlib
import textwrap

import pytest

from snugfit.integrations.step_finder import StepFinder
from support.processes import ROOT, in_child
from support.scripts import plain_output, under_budget, write_script

# One pass saves 56 MiB for backward, in cheap operators.
START = """
    import threading, torch
    from torch import nn
    from support.budgets import digest

    def network():
        return nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(16, 16), *[nn.ReLU()] * 2)))

    def batch(rows=2**16):
        return torch.rand(rows, 16)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, other = network(), network()
    first, second = (torch.optim.Adam(m.parameters()) for m in (model, other))
"""
END = "print(digest(*model.parameters(), *other.parameters(), torch.get_rng_state()))"


def assert_same_as_plain(script, *arguments, **budget):
    result = under_budget(script, *arguments, **budget)
    assert result.returncode == 0, result.stderr
    assert result.stdout == plain_output(script, *arguments)
    assert result.fields["exact"]
    return result


def test_the_example():
    arguments = ("--epochs", 2, "--batches", 1, "--pixels", 48, "--workers", 1)
    fields = assert_same_as_plain(ROOT / "examples/plain_script.py", *arguments, room_mib=80).fields
    assert fields["optimizer_steps"] == 2
    assert fields["swap_written_bytes"] > 0


def test_steady_steps_write_nothing_whatever_lies_between_them(tmp_path):
    loop = f"""
        for index in range(1, 11):
            inputs = batch()
            if index % 2:
                for _ in range(index):  # as augmentation does, it never repeats
                    inputs[0].neg_()
            model(inputs).mean().backward()
            if index % 2 == 0:
                first.step()
                first.zero_grad()
            if index % 4 == 0:
                with torch.inference_mode():
                    print(model(batch()).sum())
                torch.save(model.state_dict(), {str(tmp_path / "weights")!r})
    """
    script = write_script(tmp_path, START, loop, END)
    fields = assert_same_as_plain(script, room_mib=69, write_limit=0).fields
    assert (fields["optimizer_steps"], fields["steps"]) == (5, 12)
    # While a step is recorded, what is dropped depends on the timings. So a batch or two may leave.
    assert fields["swap_written_bytes"] == fields["learning_written_bytes"] <= 8 * 2**20
    assert fields["recomputed_ops"] > 0


LOOPS = {
    # Each with its steps and its optimizer steps, in four turns.
    "adversarial": (
        """
        fake = model(batch(64))
        (other(batch(64)) - other(fake.detach())).mean().backward()
        second.step()
        other(fake).mean().backward()
        first.step()
        """,
        (4, 8),
    ),
    "two optimizers in a row": (
        "other(model(batch(64))).sum().backward(); first.step(); second.step()",
        (4, 8),
    ),
    "two views": ("(model(batch(64)) * model(batch(64))).sum().backward(); first.step()", (4, 4)),
    "closure": (
        """
        def closure():
            (loss := model(batch(64)).sum()).backward()
            return loss
        torch.optim.LBFGS(model.parameters(), max_iter=1).step(closure)
        """,
        (4, 4),
    ),
    "no modules": ("(batch(64) @ model[0].weight).sum().backward(); first.step()", (3, 4)),
    "an optimizer around another": (
        """
        class Outer(torch.optim.SGD):
            def step(self): first.step()
        model(batch(64)).sum().backward()
        Outer(model.parameters()).step()
        """,
        (4, 4),
    ),
    "updates in backward": (
        """
        with model[0].bias.register_post_accumulate_grad_hook(lambda _: first.step()):
            model(batch(64)).sum().backward()
        """,
        (3, 4),
    ),
    "a caught interrupt": (
        """
        def interrupt(*_): raise KeyboardInterrupt
        with model[4].register_forward_hook(interrupt):
            try: model(batch(64))
            except KeyboardInterrupt: pass
        model(batch(64)).sum().backward(); first.step()
        """,
        (8, 4),
    ),
}


def four_turns(name):
    return "for _ in range(4):\n" + textwrap.indent(textwrap.dedent(LOOPS[name][0]), "    ")


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_found(name):
    def count():
        ended, names = [], {}

        @contextlib.contextmanager
        def step():
            yield
            ended.append(True)

        exec(textwrap.dedent(START), names)
        with (finder := StepFinder(step)).finding():
            exec(four_turns(name), names)
        return len(ended), finder.optimizer_steps

    assert in_child(count) == LOOPS[name][1]


def test_every_kind_of_loop_keeps_its_bits(tmp_path):
    assert_same_as_plain(write_script(tmp_path, START, *map(four_turns, LOOPS), END))


def test_training_on_a_thread_that_outlives_the_last_line(tmp_path):
    loop = f"""
        def train():
            for _ in range(4):
                model(batch()).sum().backward()
                first.step()
            {END}
        (thread := threading.Thread(target=train)).start()
    """
    result = under_budget(write_script(tmp_path, START, loop), room_mib=64)
    assert result.stdout == plain_output(write_script(tmp_path, START, loop, "thread.join()"))
    assert (result.fields["steps"], result.fields["optimizer_steps"]) == (3, 4)


def test_a_step_that_never_ends_stops_being_traced(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.memory.step_loop._MAX_OPERATORS", 1000)
    loop = """
        import gc
        from snugfit.trace.recording import Event
        def count_events():
            return sum(type(thing) is Event for thing in gc.get_objects())
        for is_long in (False, False, True):
            loss = model(batch()).sum()  # the plan has dropped part of its graph
            if is_long:
                before = count_events()
                for _ in range(2000):
                    torch.ones(1)
                assert count_events() - before < 1000
            loss.backward()
            first.step()
    """
    script = write_script(tmp_path, START, loop, END)
    assert assert_same_as_plain(script, room_mib=64, write_limit=0).fields["recomputed_ops"]


def test_a_script_with_its_own_runtime_joins_the_commands(tmp_path):
    loop = """
        import snugfit
        model(batch(64))
        with snugfit.Runtime("8GiB") as runtime:
            for _ in range(2):
                with runtime.step():
                    model(batch()).sum().backward()
                    first.step()
        model(batch()).sum().backward()
        print(runtime.stats().steps)
    """
    result = assert_same_as_plain(write_script(tmp_path, START, loop, END), room_mib=64)
    assert result.stderr.count("makes its own Runtime") == 1
    assert result.fields["swap_written_bytes"] > 0


@pytest.mark.parametrize(
    ("line", "status", "last"),
    [
        ("model(torch.ones(2, 3))", 1, "RuntimeError: mat1 and mat2"),
        ("model(batch(64)).repeat(2**16, 1)", 4, "snugfit.errors.BudgetError: The operator repeat"),
    ],
)
def test_errors_in_a_step_show_only_the_scripts_frames(tmp_path, line, status, last):
    result = under_budget(write_script(tmp_path, START, line))
    assert result.returncode == status
    assert last in result.stderr
    assert line in result.stderr
    assert "/snugfit/" not in result.stderr.replace(str(ROOT), "")
    assert ("minimum_bytes" in result.fields) == (status == 4)
    assert ("plan --script" in result.fields["advice"]) == (status == 4)


def test_a_report_that_cannot_be_written_fails_a_run_that_passed(tmp_path):
    result = under_budget("--report", "/proc/run.html", write_script(tmp_path, START))
    assert result.returncode == 5
    assert "/proc/run.html" in result.fields["error"]


def test_a_budget_that_cannot_begin_ends_the_script_with_one_line(tmp_path):
    result = under_budget(write_script(tmp_path, START, END), room_mib=-100)
    assert (result.returncode, result.stdout) == (4, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: Before any training, this process needs at least")
    assert result.fields["minimum_bytes"] > 0


def test_each_rank_has_a_report_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = under_budget("--report", tmp_path / "run.html", write_script(tmp_path, START))
    [report] = tmp_path.glob("*.html")
    assert (result.fields["rank"], result.fields["report"]) == (1, str(report))
    assert report.name == "run-rank1.html"


def test_a_script_resumes_from_its_own_checkpoint_after_a_kill(tmp_path):
    loop = """
        import os, sys
        path, last, done = sys.argv[1], int(sys.argv[2]), 0
        if os.path.exists(path):
            done, weights, moments, generator = torch.load(path)
            model.load_state_dict(weights), first.load_state_dict(moments)
            torch.set_rng_state(generator)
        for index in range(done + 1, 4):
            loss = model(batch()).mean()
            if index > last:
                os.kill(os.getpid(), 9)
            first.zero_grad(), loss.backward(), first.step()
            torch.save((index, model.state_dict(), first.state_dict(), torch.get_rng_state()), path)
    """
    script = write_script(tmp_path, START, loop, END)
    with pytest.raises(pytest.fail.Exception, match="status -9"):
        under_budget(script, tmp_path / "killed.pt", 2, room_mib=64)
    result = under_budget(script, tmp_path / "killed.pt", 3, room_mib=64)
    assert result.stdout == plain_output(script, tmp_path / "plain.pt", 3)
    assert result.fields["optimizer_steps"] == 1


def test_a_compiled_script_has_its_steps_and_one_notice(tmp_path):
    loop = "for _ in range(3): forward(batch(64)).sum().backward(); first.step()"
    result = under_budget(
        write_script(tmp_path, START, "forward = torch.compile(model)", loop, END)
    )
    assert result.stdout == plain_output(
        write_script(tmp_path, START, "forward = model", loop, END)
    )
    assert (result.fields["steps"], result.stderr.count("torch.compile(")) == (3, 0)
    assert result.stderr.count("torch.compile is off") == 1


@pytest.mark.parametrize("room_mib", [64, 1000])
def test_torchscript_traces_the_graph_of_plain_pytorch(tmp_path, room_mib):
    tracing = """
        import re, warnings
        warnings.simplefilter("ignore")

        def scaled(inputs):
            rows = inputs.view(inputs.size(0) * 2, -1)
            return rows.pow(2) * 3

        for traced in (model.eval(), scaled):
            graph = torch.jit.trace(traced, batch(4)).inlined_graph
            print(re.sub(r"___torch_mangle_\\d+", "", str(graph)))
    """
    assert_same_as_plain(write_script(tmp_path, START, tracing), room_mib=room_mib)
