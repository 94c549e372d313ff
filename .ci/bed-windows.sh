#!/usr/bin/env bash
# The tests on Windows CPython, under Wine. Arguments go to pytest, in place of the folders below.
# It takes the sample that `make test` does, with fewer storms; `--full` alone runs those folders whole.
set -euo pipefail
source .ci/lib.sh

version=3.12
home="$CACHE/windows"
python="$home/python$version"
mkdir -p "$home"

need wine wine wine64
if ! command -v micromamba >/dev/null; then
    echo "Windows CPython comes from conda-forge. Install micromamba to fetch it." >&2
    exit 1
fi
if [[ ! -e "$python/.complete" ]]; then
    rm -rf "$python"
    micromamba create -y -q -p "$python" --platform win-64 --override-channels -c conda-forge "python=$version"
    touch "$python/.complete"
fi
# WMI is turned off below, and each process that asks for the platform would wait 2 s for it. Python does without this module.
rm -f "$python/DLLs/_wmi.pyd"
# pip judges markers by the system that it runs on; uv can be told another.
if [[ ! -x "$home/uv/bin/uv" ]]; then
    "$VENV/bin/python" -m venv "$home/uv"
    "$home/uv/bin/pip" install --quiet --disable-pip-version-check uv
fi

# Ray and the cloud clients have test beds of their own, and not all of them have wheels for Windows.
requirements="$("$VENV/bin/python" .ci/requirements.py test coverage ray azure-identity uvloop boto3 moto)"
# Later wheels are built with a Rust that needs bcryptprimitives.dll, which Wine 8 lacks.
requirements+=$'\ncryptography==42.0.5\ncramjam==2.8.3'
rm -rf "$home/site"
uv=("$home/uv/bin/uv" pip install --quiet --python "$VENV/bin/python" --target "$home/site")
# pyftpdlib, and forbiddenfruit, which blockbuster needs, have no wheels, and need no compiler.
"${uv[@]}" --python-platform x86_64-pc-windows-msvc --python-version "$version" \
    --only-binary :all: --no-binary forbiddenfruit,pyftpdlib --requirements - <<<"$requirements"
"${uv[@]}" --no-deps --reinstall .

export WINEPREFIX="$home/wine" WINEDEBUG=-all
# No .NET or browser to download, no debugger to wait for, and no WMI, in which Python's platform module crashes Wine 8.
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe,wbemprox="
export LC_ALL=C.UTF-8 # or Wine cannot spell all file names
unset PYTHONDONTWRITEBYTECODE # many tests start a Python, and compiling is slow under Wine
export PYTHONPYCACHEPREFIX='C:\pycache' # pytest on Linux must not pick up Windows paths
trap 'wineserver --kill || true' EXIT # each prefix has its own server
if [[ ! -e "$WINEPREFIX/.complete" ]]; then
    wineboot --init
    wine winecfg -v win10
    wineserver --wait
    touch "$WINEPREFIX/.complete"
fi
WINEDLLOVERRIDES+=";mountmgr.sys=" # each stat would wait for its answer

if [[ $# == 0 || "$*" == --full ]]; then
    # Eager tasks would double the storms' time, and are the same on every system.
    # Of the storms, only --full runs those that are not about temp files, locks or checkpoints.
    chosen="not eager"
    [[ $# == 0 ]] && chosen+=" and (not storm or temp or fs or checkpoints)"
    set -- "$@" -k "$chosen" tests/{core,retry,guards,disk,temp,fs,formats,stores,transfer,checkpoints,cli} \
        tests/test_{sync,windows}.py tests/integrations/test_fsspec.py
fi
# Now and then a randomly placed heap lies where Wine must map a page, and the start fails.
wine=(setarch -R wine)
setarch -R true 2>/dev/null || wine=(wine) # some containers forbid it
# Wine's Z: is the root. Python fails at start if its output is a file, hence the pipe.
PYTHONPATH="Z:$home/site" WINEPATH="Z:$python/Library/bin" \
    "${wine[@]}" "$python/python.exe" -m pytest -n 2 --dist worksteal --timeout 600 -p no:cacheprovider "$@" </dev/null 2>&1 | cat
