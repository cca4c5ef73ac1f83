"""What a script sees of its process, and what is seen of it. The oracle is `python` itself."""

import json
import py_compile
import signal
import subprocess
import sys
import zipapp

import pytest

from support.scripts import write_script

SNUGFIT_RUN = (sys.executable, "-m", "snugfit", "run")
SUMMARY = "snugfit: no budget applied, since this process did not import torch.\n"

SURROUNDINGS = """
    import atexit, pickle, sys, threading
    import __main__

    class Point:
        pass

    def late():
        threading.main_thread().join()
        print("thread", type(pickle.loads(pickle.dumps(Point()))))

    threading.Thread(target=late).start()
    atexit.register(print, "exit handler")
    print(sys.argv, sys.path, sys.exc_info(), sys.excepthook, input())
    print(vars(__main__) is globals(), sorted(globals()), type(__builtins__), type(__loader__))
    print(__name__, __file__, __package__, __cached__, __spec__ and __spec__.name)
    print({"torch", "numpy"} & set(sys.modules))
"""


def run(program, *arguments, cwd):
    command = [*program, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, input="typed\n", capture_output=True, text=True)


def assert_like_python(*arguments, cwd):
    expected, found = (run(way, *arguments, cwd=cwd) for way in ([sys.executable], SNUGFIT_RUN))
    assert (found.returncode, found.stdout) == (expected.returncode, expected.stdout)
    assert found.stderr == expected.stderr + SUMMARY
    return found


@pytest.mark.parametrize("target", ["link.py", "-m app.script", "app.pyz", "script.pyc"])
def test_a_script_sees_what_it_would_under_python(tmp_path, target):
    (app := tmp_path / "app").mkdir()
    script = write_script(app, SURROUNDINGS)
    (app / "__main__.py").write_text(script.read_text())
    (tmp_path / "link.py").symlink_to(script)
    zipapp.create_archive(app)
    py_compile.compile(script, tmp_path / "script.pyc")
    arguments = ("--memory", "a b", "--help", "-m", "--", "", "--json")
    result = assert_like_python(*target.split(), *arguments, cwd=tmp_path)
    assert result.stdout.endswith("thread <class '__main__.Point'>\nexit handler\n")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("sys.exit(7)", 7),
        ("sys.exit('in words')", 1),
        ("try: 1 / 0\nfinally: raise EOFError", 1),
        ("def broken(:", 1),
        ("sys.excepthook = lambda *error: print(error[1]); [][0]", 1),
        ("log = open(1, 'w'); log.write('buffered'); signal.raise_signal(2)", -signal.SIGINT),
        ("signal.signal(15, lambda *_: sys.exit(9)); signal.raise_signal(15)", 9),
        ("sys.stderr = sys.stdout; os.fork() and print(os.wait()[1]); sys.exit(3)", 3),
    ],
)
def test_a_script_ends_as_it_would_under_python(tmp_path, source, status):
    # A background job starts with SIGINT ignored.
    start = "import os, signal, sys; signal.signal(2, signal.default_int_handler)"
    write_script(tmp_path, start, source)
    assert assert_like_python("script.py", cwd=tmp_path).returncode == status


def test_a_signal_that_kills_python_kills_the_run(tmp_path):
    write_script(tmp_path, "import signal; signal.raise_signal(15)")
    assert run(SNUGFIT_RUN, "script.py", cwd=tmp_path).returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere.py", "nowhere.py cannot be read"),
        ("python3 script.py", "Leave it out"),
        ("--memory 900 script.py", "ambiguous"),
        ("--report . script.py", "is a folder"),
    ],
)
def test_mistakes_are_refused_before_the_script_starts(tmp_path, arguments, cause):
    write_script(tmp_path, "print('started')")
    result = run(SNUGFIT_RUN, *arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert cause in line


def test_a_script_sets_torch_up_and_imports_the_compiler_itself(tmp_path):
    write_script(
        tmp_path,
        """
        import atexit, os, sys
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        from snugfit import Snapshots  # which is then what imports torch
        import torch

        os.chdir("/")
        model = torch.nn.Linear(1, 1)
        for index in range(3):
            model(torch.tensor([index**2.0])).backward()
        atexit.register(lambda: print(torch.get_num_threads(), model.weight.grad.item()))
        assert "torch._dynamo" not in sys.modules
        torch.compile(torch.sin, backend=print)(torch.ones(1))
        """,
    )
    result = run(SNUGFIT_RUN, "--report", "run.html", "script.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "1 5.0\n"), result.stderr
    assert "\nsnugfit\nsteps    2, and 0 of an optimizer\nmemory " in result.stderr
    assert "torch.compile is off" in result.stderr
    assert "</html>" in (tmp_path / "run.html").read_text()


def test_spawned_processes_find_the_scripts_functions(tmp_path):
    source = """
        import multiprocessing
        def work():
            print(__name__)
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    write_script(tmp_path, source)
    assert assert_like_python("script.py", cwd=tmp_path).stdout == "__mp_main__\n"


def test_json_is_alone_on_standard_output(tmp_path):
    write_script(tmp_path, "import os; print('mine', flush=True); os.system('echo theirs')")
    result = run(SNUGFIT_RUN, "--json", "script.py", cwd=tmp_path)
    assert json.loads(result.stdout) == {"steps": 0, "optimizer_steps": 0}
    assert result.stderr == "mine\ntheirs\n"
