#!/usr/bin/env bash
# The wheel, the sdist and a git URL, installed in clean environments: bare, with extras, and at the lower bounds.
set -euo pipefail
source .ci/lib.sh

need git git
need ip iproute2
need openssl openssl
need redis-server redis-server
need unshare util-linux

home="$CACHE/package"
if [[ ! -e "$home/.complete" ]]; then
    rm -rf "$home"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --target "$home/uv" uv
    touch "$home/.complete"
fi
work="$(mktemp -d -p "$home")" # beside uv's cache, so that installing only makes links
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

uv() {
    "$home/uv/bin/uv" --quiet --cache-dir "$home/cache" "$@" --python "$python"
}

# try TITLE JOBS REQUIREMENT...: install in a new environment, and run these jobs of package_jobs.py with only loopback.
try() {
    echo "$1: $2"
    rm -rf "$work/env"
    python="$VENV/bin/python" uv venv --no-project "$work/env"
    python="$work/env/bin/python" uv pip install "${@:3}"
    local scratch
    scratch="$(mktemp -d -p "$work")"
    # $2 is a list of words.
    env -i -C "$scratch" HOME="$scratch" PATH="$work/env/bin:$PATH" PYTHONPYCACHEPREFIX="$work/bytecode" \
        AWS_EC2_METADATA_DISABLED=true \
        unshare -n sh -c 'ip link set lo up && exec timeout 120 python "$@"' sh "$PWD/.ci/package_jobs.py" $2
}

python="$VENV/bin/python" uv build --out-dir "$work/dist" # the sdist, and the wheel from that
wheel="$(echo "$work"/dist/*.whl)"
sdist="$(echo "$work"/dist/*.tar.gz)"

# A repository of its own, since the checkout may be shallow, on no branch, or have changes that are not committed.
git init --quiet "$work/repo"
git --git-dir "$work/repo/.git" --work-tree . add --all
git -C "$work/repo" -c user.name=ci -c user.email=ci@localhost -c commit.gpgsign=false commit --quiet --message Package

extras="aws azure codecs fast fsspec gcs otel ray redis"
for url in "file://$wheel" "file://$sdist" "git+file://$work/repo"; do
    try "${url##*/}" "core demo" "cleanstop @ $url"
    try "${url##*/} [all]" "$extras" "cleanstop[all] @ $url"
done
for extra in $extras; do
    try "${wheel##*/} [$extra]" "$extra" "cleanstop[$extra] @ file://$wheel"
done

# Pinned, since a resolver that is only asked for the lowest versions passes over a bound that cannot be installed.
"$VENV/bin/python" .ci/requirements.py all | sed 's/>=/==/' >"$work/lowest.txt"
if grep -v '^[^;]*==' "$work/lowest.txt"; then
    echo "These have no lower bound. Give each one in pyproject.toml." >&2
    exit 1
fi
try "lower bounds" "core demo $extras" "$wheel" --requirement "$work/lowest.txt"
