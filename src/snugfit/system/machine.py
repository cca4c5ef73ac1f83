"""What this computer calls itself."""

import contextlib
import platform
import re
from pathlib import Path

# A board's name, and a PC's.
_MODEL_FILES = "/proc/device-tree/model", "/sys/class/dmi/id/product_name"


def describe_machine() -> str:
    """Its model if it has one, and its processor."""
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = found[1] if found else platform.machine()
    for path in _MODEL_FILES:
        with contextlib.suppress(OSError):
            model = Path(path).read_text(errors="replace").strip("\0 \n")
            return f"{model}, {processor}" if model else processor
    return processor
