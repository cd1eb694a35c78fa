#!/usr/bin/env bash
# Installs the committed project outside the checkout, and runs it: from a wheel, from a git URL, and
# by the install steps of the Dockerfiles. Needs the package index.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q -c core.symlinks=false "$root" source

echo "== docker/install.sh build: from a wheel"
sh source/docker/install.sh build source build-env
build-env/bin/partitioner demo -o demo | tail -n 2

echo "== docker/install.sh runtime: without the planner's dependencies"
sh source/docker/install.sh runtime source runtime-env
runtime-env/bin/partitioner run demo/detector.bundle -i demo/detector.npz -o out.npz

echo "== from a git URL"
build-env/bin/python -m pip uninstall -q -y trt-partitioner
build-env/bin/python -m pip install -q "git+file://$root"
build-env/bin/partitioner demo | tail -n 2
