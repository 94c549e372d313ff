#!/usr/bin/env bash
# Cloud sources and uploads, against SeaweedFS (S3) and Azurite (Azure). Arguments go to pytest.
set -euo pipefail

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
"$VENV/bin/python" -m pytest -n 2 --dist worksteal --full tests/cloud "$@"
