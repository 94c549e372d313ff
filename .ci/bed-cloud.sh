#!/usr/bin/env bash
# Cloud sources and uploads, against SeaweedFS (S3) and Azurite (Azure). Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need ip iproute2
need unshare util-linux

home="$CACHE/cloud"
if [[ ! -e "$home/.complete" ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "SeaweedFS and Node.js come from conda-forge. Install micromamba to fetch them." >&2
        exit 1
    fi
    rm -rf "$home"
    micromamba create -y -q -p "$home/env" --override-channels -c conda-forge seaweedfs=4.18 nodejs=22
    PATH="$home/env/bin:$PATH" npm install --silent --ignore-scripts --no-audit --no-fund --no-update-notifier \
        --prefix "$home/azurite" azurite@3.37.0
    touch "$home/.complete"
fi

export PATH="$home/env/bin:$PATH" # Azurite needs its node
export CLEANSTOP_TEST_WEED="$home/env/bin/weed"
export CLEANSTOP_TEST_AZURITE="$home/azurite/node_modules/.bin/azurite-blob"
export AWS_EC2_METADATA_DISABLED=true
# A search for credentials may end at a metadata address, so the tests get a network with nothing but loopback.
unshare -n sh -c 'ip link set lo up && exec "$@"' sh \
    "$VENV/bin/python" -m pytest -n 2 --dist worksteal --full tests/cloud "$@"
