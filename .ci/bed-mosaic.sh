#!/usr/bin/env bash
# MDS datasets written and read by MosaicML's own code. Arguments go to pytest.
set -euo pipefail

site="$CACHE/mosaic-0.13.0"
if [[ ! -e "$site/.complete" ]]; then
    rm -rf "$site"
    # Its own requirements include torch and every cloud's client, which the writer and the reader do not use.
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$site" \
        mosaicml-streaming==0.13.0 'numpy<2.2' pillow catalogue filelock zstd python-snappy
    touch "$site/.complete"
fi
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" "$VENV/bin/python" -m pytest --full tests/mosaic "$@"
