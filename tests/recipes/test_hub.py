"""Each way in which fetching a model fails is named. The hub is a mock on this machine."""

import contextlib
import hashlib
import http.server
import resource
import shutil
import signal
import threading
import time

import pytest
from huggingface_hub import constants

from snugfit.errors import DataError, StorageError
from snugfit.recipes.exporting import export_gguf
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from snugfit.recipes.models import hub
from snugfit.recipes.models.language import LanguageModel

NAME, COMMIT = "owner/model", "1" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Its server has a `folder`, and `faults` by the name of a file, or by "*" for any."""

    def do_GET(self):
        file = self.path.rpartition("/")[2]
        path, faults = self.server.folder / file, self.server.faults
        self.server.asked.append((self.command, file))
        fault = faults.get(file) or faults.get("*")
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            self.answer(*fault)
            return
        if "/resolve/" not in self.path or not path.exists():
            self.answer(404, self.server.absent)
            return
        body = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        self.answer(200, headers, len(body))
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def answer(self, status, headers, size_bytes=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": size_bytes}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, tmp_path, **faults):
    """The test has a process of its own, so nothing is put back."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.faults, server.asked = folder, faults, []
    server.absent = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
    constants.ENDPOINT = f"http://127.0.0.1:{server.server_port}"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = (
        constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    )
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(tmp_path / "cache"), False
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    time.sleep = lambda _: None  # between the client's tries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def load():
    hub._fetch_small_files.cache_clear()  # as in a new process
    return LanguageModel(Source(NAME))


@pytest.mark.parametrize(
    ("file", "fault", "said"),
    [
        ("*", "drop", "connection to the model hub"),
        ("model.safetensors", "drop", "connection to the model hub"),
        ("model.safetensors", "cut", "connection to the model hub"),
        ("chat_template.jinja", "drop", "connection to the model hub"),
        ("model.safetensors", (503, {}), "has failed .HTTP 503"),
        ("model.safetensors", (429, {}), "limits the rate"),
        ("model.safetensors", (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ("*", (401, {"X-Error-Code": "RepoNotFound"}), "has no such model"),
        ("*", (404, {}), "has no config.json by that name"),
        ("*", (403, {}), "is refused"),
        ("*", (200, {}), "is no model hub"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(tiny, tmp_path, file, fault, said):
    with serving(tiny / "llama", tmp_path, **{file: fault}) as server:
        with pytest.raises(DataError, match=said) as failure:
            load()
        assert "pickle" not in str(failure.value)
        server.faults.clear()
        assert load().processor.chat_template


@pytest.mark.parametrize("is_mirror", [False, True])
def test_with_no_hub_only_a_cached_model_loads(tiny, tmp_path, is_mirror):
    with serving(tiny / "llama", tmp_path) as server:
        server.absent = {} if is_mirror else server.absent
        constants.HF_HUB_OFFLINE = True
        with pytest.raises(DataError, match="offline mode"):
            load()
        constants.HF_HUB_OFFLINE = False
        load()
    for constants.HF_HUB_OFFLINE in (False, True):
        assert load().processor.chat_template


def test_a_gguf_file_on_the_hub(tiny, tmp_path):
    file = tmp_path / "files/a.gguf"
    export_gguf(Source(str(tiny / "llama")), file, None, Host(), adapter_only=False)
    with serving(file.parent, tmp_path):
        assert LanguageModel(Source(f"{NAME}/a.gguf")).processor.chat_template
        with pytest.raises(DataError, match=rf"no b\.gguf in {NAME}"):
            LanguageModel(Source(f"{NAME}/b.gguf"))


def test_pickles_are_mentioned_only_where_there_is_one(tiny, tmp_path):
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    with serving(folder, tmp_path / "a"), pytest.raises(DataError, match="does not read ONNX"):
        load()
    (folder / "pytorch_model.bin").write_bytes(b"any")
    with (
        serving(folder, tmp_path / "b") as server,
        pytest.raises(DataError, match="--allow-pickle"),
    ):
        load()
    assert ("GET", "pytorch_model.bin") not in server.asked


def test_a_quantized_model_is_refused_before_its_weights_are_fetched(tiny, tmp_path):
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    with serving(folder, tmp_path) as server, pytest.raises(DataError, match="with awq"):
        load()
    assert ("GET", "model.safetensors") not in server.asked


def test_a_cache_that_takes_no_more(tiny, tmp_path):
    """A limit on the size of files stands in for a full drive."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with serving(tiny / "llama", tmp_path), pytest.raises(StorageError, match=r"cache.*too large"):
        load()
