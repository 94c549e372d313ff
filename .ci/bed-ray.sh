#!/usr/bin/env bash
# The tests on a two-node Ray cluster. Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need ip iproute2
need unshare util-linux

home="$CACHE/ray"
if [[ ! -e "$home/.complete-train" ]]; then
    rm -rf "$home"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --target "$home" "ray[train]"
    touch "$home/.complete-train"
fi

# Ray probes outside addresses to learn its own, so it gets a network with nothing but loopback.
PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$home" unshare -n sh -c 'ip link set lo up && exec "$@"' sh \
    "$VENV/bin/python" -m pytest --full tests/ray "$@"
