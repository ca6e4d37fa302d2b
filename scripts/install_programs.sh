#!/usr/bin/env bash
# Put the outside programs that the checks use in .tools/bin: buf, helm, prometheus and promtool.
# Needs micromamba, and Debian's apt with current package lists. What is there already is kept.
set -euo pipefail

for program in micromamba apt-get dpkg-deb; do
    if ! command -v "$program" >/dev/null; then
        echo "$0 needs $program. Install it, or put buf, helm, prometheus and promtool on PATH yourself." >&2
        exit 1
    fi
done

cd "$(dirname "$0")/.."
mkdir -p .tools/bin
cd .tools

if [[ ! -x conda/bin/buf || ! -x conda/bin/helm ]]; then
    rm -rf conda
    micromamba create --quiet --yes --prefix "$PWD/conda" --override-channels --channel conda-forge buf kubernetes-helm
fi

# Debian's package has promtool, which conda-forge's lacks. Unpacking it, unlike installing it, starts no service.
if [[ ! -x prometheus/usr/bin/prometheus || ! -x prometheus/usr/bin/promtool ]]; then
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    # Run as root, apt downloads as a user of its own, who must be able to write here.
    if ((EUID == 0)); then chown _apt "$download"; fi
    (cd "$download" && apt-get download -qq prometheus)
    dpkg-deb --extract "$download"/prometheus_*.deb prometheus
fi

ln -sf ../conda/bin/{buf,helm} ../prometheus/usr/bin/{prometheus,promtool} bin/
