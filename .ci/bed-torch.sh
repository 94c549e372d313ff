#!/usr/bin/env bash
# The tests with real torch, Lightning, transformers and SeaweedFS. Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need ip iproute2
need unshare util-linux
need_seaweedfs

python="$VENV/bin/python"
wanted=(numpy lightning s3fs transformers accelerate)
if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' torch "${wanted[@]}"; then
    # An environment, since with --target pip would not see this torch, and would fetch another for Lightning.
    home="$CACHE/torch"
    if [[ "$(cat "$home/.complete" 2>/dev/null)" != "${wanted[*]}" ]]; then
        rm -rf "$home"
        "$python" -m venv "$home"
        "$home/bin/python" -m pip install --quiet --disable-pip-version-check torch==2.13.0
        "$home/bin/python" -m pip install --quiet --disable-pip-version-check torch==2.13.0 "${wanted[@]}"
        echo "${wanted[*]}" >"$home/.complete"
    fi
    packages="$("$home/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
    export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$packages"
fi

# Ranks listen for each other, so they get a network with nothing but loopback.
unshare -n sh -c 'ip link set lo up && exec "$@"' sh "$python" -m pytest --full tests/torch "$@"
