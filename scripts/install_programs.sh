#!/usr/bin/env bash
# Put the outside programs that the checks use in .tools/bin. What is there already is kept.
# Needs micromamba, and Debian's apt with current package lists. docs/contributing.md lists what else the tests need.
set -euo pipefail

FROM_CONDA=(buf helm minio etcd kube-apiserver kubectl)

for program in micromamba apt-get dpkg-deb; do
    if ! command -v "$program" >/dev/null; then
        echo "$0 needs $program. Install it, or put ${FROM_CONDA[*]} haproxy prometheus promtool on PATH yourself." >&2
        exit 1
    fi
done

cd "$(dirname "$0")/.."
mkdir -p .tools/bin
cd .tools

if ! (cd conda/bin && ls "${FROM_CONDA[@]}") >/dev/null 2>&1; then
    rm -rf conda
    micromamba create --quiet --yes --prefix "$PWD/conda" --override-channels --channel conda-forge \
        buf kubernetes-helm minio-server etcd kubernetes-server kubernetes-client
fi
ln -sf "${FROM_CONDA[@]/#/../conda/bin/}" bin/

# Debian's Prometheus has promtool, which conda-forge's lacks. Unpacking, unlike installing, starts no service.
for package in prometheus haproxy; do
    if [[ ! -d $package ]]; then
        download=$(mktemp -d)
        # Run as root, apt downloads as a user of its own, who must be able to write here.
        if ((EUID == 0)); then chown _apt "$download"; fi
        (cd "$download" && apt-get download -qq "$package")
        dpkg-deb --extract "$download"/*.deb "$package.partial"
        mv "$package.partial" "$package"
        rm -rf "$download"
    fi
done
ln -sf ../prometheus/usr/bin/{prometheus,promtool} ../haproxy/usr/sbin/haproxy bin/
