"""From chats to a conversation and a file for Ollama, as a user sees it."""

import json
import os
import re
import signal
import time
from importlib.metadata import version

import pytest

from snugfit.cli import pulse
from snugfit.recipes.training import _Run
from support.tiny_models import write_chats


@pytest.fixture(scope="module")
def trained(snugfit, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    assert not snugfit(
        "export", "--model", tiny / "llama", "--out", folder / "base.gguf"
    ).returncode
    job = "--model", folder / "base.gguf", "--data", write_chats(folder / "a.jsonl")
    result = snugfit("train", *job, "--out", folder / "run", "--epochs", 4, "--lr", 0.01)
    return folder / "run", result


def test_what_training_says(trained):
    out, result = trained
    assert re.search(r"step 32/32 .* tokens/s +0 s left", result.stderr)
    assert re.search(r"precision +(int8|float32) products", result.stdout)
    assert (out / "report.html").read_text().count("<bdi>fig axe</bdi>") == 2 * 2


def test_a_conversation(snugfit, trained):
    typed = b" pear plum\n\n saw \xff\n/clear\n pear plum\n/bye\nnever read\n"
    result = snugfit("chat", "--model", trained[0], typed=typed)
    assert "warning" not in result.stderr
    said = result.stdout.splitlines()
    assert (len(said), said[0], said[2]) == (3, "fig axe", "fig axe")
    answers = snugfit("chat", "--model", trained[0], "--json", typed=typed).fields["answers"]
    first, second, third = (answer["prompt_tokens"] for answer in answers)
    assert second > 2 * first == 2 * third
    long = snugfit("chat", "--model", trained[0], "--json", typed=b" pear plum\n" * 9).fields
    assert max(answer["prompt_tokens"] for answer in long["answers"]) < 96


def test_the_modelfile_has_the_chat_template(snugfit, trained, tmp_path):
    fields = snugfit(
        "export", "--model", trained[0], "--out", tmp_path, "--format", "gguf", "--json"
    ).fields
    assert (fields["merged"], fields["file"]) == (True, str(tmp_path / "model.gguf"))
    text = (tmp_path / "Modelfile").read_text()
    assert (
        r'(eq $last "user") (eq .Role "assistant") }}{{ "<|end|>\n<|start|>assistant\n" }}' in text
    )
    assert text.endswith('PARAMETER stop "<|end|>"\n')
    assert snugfit("generate", "--model", tmp_path, "--prompt", " pear").stdout == "fig axe\n"
    assert (
        snugfit(
            "export", "--model", trained[0], "--out", tmp_path / "a", "--adapter-only"
        ).returncode
        == 2
    )


def test_a_slow_step_is_not_silent_and_ctrl_c_leaves_an_adapter_and_a_report(
    snugfit, tiny, tmp_path, monkeypatch
):
    def note_step(*arguments, note=_Run._note_step):
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        note(*arguments)

    monkeypatch.setattr(pulse, "_SILENT_SECONDS", 0.05)
    monkeypatch.setattr(_Run, "_note_step", note_step)
    job = "--model", tiny / "llama", "--data", write_chats(tmp_path / "a.jsonl"), "--out", tmp_path
    result = snugfit("train", *job, "--json")
    assert (result.returncode, result.fields["model_dir"]) == (130, str(tmp_path / "model"))
    assert "in step 1 of 24 (" in result.stderr
    assert "A second Ctrl-C" in result.stderr
    assert "with 23 steps left" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "model/snugfit.json").read_text())["step"] == 1


def test_the_version(snugfit):
    assert snugfit("--version").stdout == f"snugfit {version('snugfit')}\n"
