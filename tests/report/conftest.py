from html.parser import HTMLParser

import pytest

from snugfit.report.records import Row


class Page(HTMLParser):
    """Parses a page, and fails if it is ill-formed, or could run or fetch anything."""

    def __init__(self, source):
        super().__init__()
        self.source, self.text, self.elements, self._open = source, "", [], []
        self.feed(source)
        assert not self._open
        assert "url(" not in source
        assert "@import" not in source

    def handle_starttag(self, name, attributes):
        attributes = dict(attributes)
        assert name not in ("script", "img", "link", "iframe", "a")
        assert not any(key.startswith("on") or key in ("src", "href") for key in attributes)
        assert not any(word in attributes.get("d", "") for word in ("nan", "inf"))
        assert name != "svg" or attributes["aria-label"]
        self.elements.append((name, attributes))
        if name not in ("meta", "wbr"):
            self._open.append(name)

    def handle_endtag(self, name):
        assert self._open.pop() == name

    def handle_data(self, text):
        if "style" not in self._open:
            self.text += text + "\n"

    def paths(self, classes):
        return [a["d"] for name, a in self.elements if name == "path" and a["class"] == classes]


@pytest.fixture
def parse():
    return Page


@pytest.fixture
def row():
    def make(step, **changes):
        values = dict.fromkeys(("epoch", "seconds", "loss", "examples_per_second"), 1.5)
        values |= {"learning_rate": 3e-4, "peak_bytes": 2**33 + 1, "written_bytes": 0}
        return Row(step=step, **values | changes)

    return make
