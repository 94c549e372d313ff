#!/usr/bin/env bash
# Cloud sources and uploads, against SeaweedFS and MinIO (S3) and Azurite (Azure). Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need ip iproute2
need unshare util-linux
need_seaweedfs
need_minio

home="$CACHE/cloud"
if [[ ! -e "$home/.complete" ]]; then
    rm -rf "$home/azurite"
    PATH="$home/env/bin:$PATH" npm install --silent --ignore-scripts --no-audit --no-fund --no-update-notifier \
        --prefix "$home/azurite" azurite@3.37.0
    touch "$home/.complete"
fi

export PATH="$home/env/bin:$PATH" # Azurite needs its node
export CLEANSTOP_TEST_AZURITE="$home/azurite/node_modules/.bin/azurite-blob"
# A search for credentials may end at a metadata address, so the tests get a network with nothing but loopback.
unshare -n sh -c 'ip link set lo up && exec "$@"' sh \
    "$VENV/bin/python" -m pytest -n 2 --dist worksteal --full tests/cloud "$@"
