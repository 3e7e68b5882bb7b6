#!/usr/bin/env bash
# Unpacks AMD's Vulkan driver RADV and Mesa's stand-in for a card into a folder, for INFER_TEST_RADV to name.
# It needs Debian after `apt-get update`. It installs nothing, so the system's own drivers stay as they are.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $release" 'Origin: Debian' | sed -n 1p)
suites=("$release")
if [ "$release" = bookworm ]; then
    suites+=(bookworm-backports) # Its own Mesa is older than RADV's cooperative matrices.
fi
for suite in "${suites[@]}"; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done >sources.list
mkdir -p lists/partial
apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$work"
    -o Dir::State::Lists="$work/lists" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" download --target-release "${suites[-1]}" mesa-vulkan-drivers mesa-drm-shim libdrm2 libdrm-amdgpu1 \
    libelf1 libwayland-client0 libx11-xcb1 libxcb-{dri3-0,present0,randr0,shm0,sync1,xfixes0} libxshmfence1
mkdir -p "$folder"
for package in *.deb; do
    dpkg-deb --extract "$package" "$folder"
done
