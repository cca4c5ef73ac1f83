import pytest

from snugfit.data.opening import open_dataset
from snugfit.data.tasks import Hints


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def read():
    def read(path, task=None, passage_characters=2000, **columns):
        return open_dataset(path, task, Hints(**columns), passage_characters=passage_characters)

    return read
