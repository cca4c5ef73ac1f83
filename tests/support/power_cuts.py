"""Watches the calls that change one folder, and lists what a power cut could leave at each."""

import contextlib
import itertools
import os
from pathlib import Path
from unittest import mock


class Drive:
    """Data is lost until its file is synced. Until the folder is, any of its changes may be."""

    def __init__(self, folder):
        self._folder = folder
        self._live = {path.name: [path.read_bytes()] * 2 for path in folder.iterdir()}
        self._durable = dict(self._live)  # each file is its bytes, then those that are synced
        self._changes = []  # each maps names to files, or to None
        self.images = {}  # what could be left, and the last `progress` at which it could
        self.progress = 0
        self.calls = set()

    @contextlib.contextmanager
    def watching(self):
        names = ("open", "write", "fsync", "rename", "unlink")
        with mock.patch.multiple(os, **{name: self._watched(name) for name in names}):
            yield

    def cut(self):
        for kept in itertools.product((False, True), repeat=len(self._changes)):
            names = dict(self._durable)
            for change in itertools.compress(self._changes, kept):
                names |= change
            image = frozenset((name, file[1]) for name, file in names.items() if file)
            self.images[image] = self.progress  # the latest asks the most

    def _watched(self, name):
        real = getattr(os, name)

        def call(subject, *args):
            result = real(subject, *args)
            is_fd = isinstance(subject, int)
            path = Path(os.readlink(f"/proc/self/fd/{subject}") if is_fd else subject)
            if self._folder in (path, path.parent):
                getattr(self, f"_{name}")(path, *args)
                self.calls.add(name)
                self.cut()
            return result

        return call

    def _change(self, change):
        self._changes.append(change)
        self._live = {name: file for name, file in (self._live | change).items() if file}

    def _open(self, path, flags, mode=0):
        assert not (flags & os.O_WRONLY and path.name in self._live), "a file is written in place"
        if flags & os.O_CREAT and path.name not in self._live:
            self._change({path.name: [b"", b""]})

    def _write(self, path, data):
        self._live[path.name][0] += bytes(data)

    def _fsync(self, path):
        if path == self._folder:
            self._durable, self._changes = dict(self._live), []
        else:
            self._live[path.name][1] = self._live[path.name][0]

    def _rename(self, path, to):
        self._change({path.name: None, Path(to).name: self._live[path.name]})

    def _unlink(self, path):
        self._change({path.name: None})
