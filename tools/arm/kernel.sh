#!/usr/bin/env bash
# Usage: kernel.sh PAGE_KIB IMAGE
# Builds a small arm64 Linux with pages of that size, from the distribution's source.
set -euo pipefail
page_kib=$1 image=$(realpath -m "$2") fragment=$(dirname "$(realpath "$0")")/kernel.config
folder=$(dirname "$image")
mkdir -p "$folder"
cd "$folder"

if [ ! -e linux ]; then
    package=$(apt-cache depends linux-source | awk '/Depends: linux-source-/ { print $2 }')
    apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$package"
    mkdir -p linux.partial
    dpkg-deb --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" |
        tar -xJ -C linux.partial --strip-components=1
    rm "$package"_*.deb
    mv linux.partial linux
fi

objects=$folder/objects-$page_kib
build=(make -s -C linux ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu- "O=$objects")
"${build[@]}" tinyconfig >/dev/null
{ cat "$fragment" && echo "CONFIG_ARM64_${page_kib}K_PAGES=y"; } >>"$objects/.config"
"${build[@]}" olddefconfig 2>/dev/null # it warns of each line that overrides tinyconfig's
"${build[@]}" -j "$(nproc)" Image
cp "$objects/arch/arm64/boot/Image" "$image"
rm -r "$objects"
