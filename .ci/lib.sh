# Functions for .ci/run and the test beds.

# need COMMAND PACKAGE...: install Debian packages unless the command is there.
need() {
    command -v "$1" >/dev/null && return
    flock "$CACHE/apt.lock" apt-get update -qq
    DEBIAN_FRONTEND=noninteractive flock "$CACHE/apt.lock" apt-get install -y -qq --no-install-recommends "${@:2}"
}

# find_python VERSION: print the path of a Python that can make a venv, installing one if there is none.
find_python() {
    local version="$1" prefix="$CACHE/python$1" candidate
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python "$prefix/bin/python"; do
        # Running it weeds out pyenv's shims for versions that are not selected.
        "$candidate" -c 'import ensurepip, ssl, sys; print(sys.executable)' 2>/dev/null && return
    done
    if ! command -v micromamba >/dev/null; then
        echo "Python $version was not found. Install it, or micromamba to fetch it." >&2
        return 1
    fi
    micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "python=$version" pip >&2 || return
    echo "$prefix/bin/python"
}

# need_seaweedfs: install SeaweedFS unless it is there, and name it in CLEANSTOP_TEST_WEED.
need_seaweedfs() {
    local prefix="$CACHE/cloud/env"
    if [[ ! -e "$prefix/.complete" ]] && ! "$prefix/bin/weed" version &>/dev/null; then
        if ! command -v micromamba >/dev/null; then
            echo "SeaweedFS and Node.js come from conda-forge. Install micromamba to fetch them." >&2
            return 1
        fi
        rm -rf "$prefix"
        # Node.js is for Azurite, which shares this environment.
        micromamba create -y -q -p "$prefix" --override-channels -c conda-forge seaweedfs=4.18 nodejs=22 >&2 || return
    fi
    touch "$prefix/.complete"
    export CLEANSTOP_TEST_WEED="$prefix/bin/weed" AWS_EC2_METADATA_DISABLED=true
}

# need_minio: install MinIO unless it is there, and name it in CLEANSTOP_TEST_MINIO.
need_minio() {
    local prefix="$CACHE/cloud/minio"
    (
        flock 9 # two beds that run at the same time need it
        [[ -e "$prefix/.complete" ]] && exit
        rm -rf "$prefix"
        micromamba create -y -q -p "$prefix" --override-channels -c conda-forge minio-server=2025.01.20.14.49.07 >&2 || exit
        touch "$prefix/.complete"
    ) 9>"$CACHE/minio.lock" || return
    export CLEANSTOP_TEST_MINIO="$prefix/bin/minio"
}

# Sets S5CMD, the benchmarks' peer for buckets.
need_s5cmd() {
    local prefix="$CACHE/s5cmd"
    if [[ ! -e "$prefix/.complete" ]]; then
        rm -rf "$prefix"
        micromamba create -y -q -p "$prefix" --override-channels -c conda-forge s5cmd >&2 || return
        touch "$prefix/.complete"
    fi
    S5CMD="$prefix/bin/s5cmd"
}
