#!/usr/bin/env bash
# Usage: unpack.sh ROOT TORCH_VERSION
# Fills ROOT with the distribution's arm64 Python, and aarch64 wheels. It installs nothing on the host.
set -euo pipefail
mkdir -p "$1"
root=$(realpath "$1") torch=$2
apt=$(dirname "$root")/apt

# An apt of its own, with the host's sources, which believes that nothing is installed.
mkdir -p "$apt"/{lists,archives}/partial
touch "$apt/status"
options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=true
    -o "APT::Sandbox::User=$(id -un)" -o "Dir::State=$apt" -o "Dir::State::status=$apt/status"
    -o "Dir::Cache=$apt")
apt-get "${options[@]}" update
apt-get "${options[@]}" install --download-only --no-install-recommends \
    python3 libstdc++6 busybox-static
for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done

version=$(readlink "$root/usr/bin/python3")
wheels=(--quiet --upgrade --only-binary :all: --python-version "${version#python}"
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64
    --platform manylinux2014_aarch64 --target "$root/usr/lib/python3/dist-packages")
# pip would pick torch's dependencies for the host's processor, and so bring CUDA.
python3 -m pip install "${wheels[@]}" --no-deps "torch==$torch"
python3 -m pip install "${wheels[@]}" filelock fsspec jinja2 networkx sympy typing-extensions \
    numpy rich typer xxhash hypothesis pillow pytest pytest-timeout safetensors gguf
python3 -m compileall -qq "$root/usr/lib/$version"

# With -0 this script is `sys.executable`, so child interpreters start without binfmt_misc.
cat >"$root/usr/bin/emulated-python" <<'END'
#!/bin/sh
bin=$(dirname "$(realpath "$0")")
exec qemu-aarch64-static -cpu cortex-a76 -L "$bin/../.." -0 "$bin/emulated-python" "$bin/python3" "$@"
END
chmod +x "$root/usr/bin/emulated-python"
