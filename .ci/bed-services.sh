#!/usr/bin/env bash
# Time-outs against a real PostgreSQL, through its usual drivers. Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need pg_ctlcluster postgresql

packages=(asyncpg 'psycopg[binary]' 'sqlalchemy[asyncio]')
site="$CACHE/services-$(cksum <<<"${packages[*]}" | cut -d' ' -f1)"
if [[ ! -e "$site/.complete" ]]; then
    rm -rf "$site"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --target "$site" "${packages[@]}"
    touch "$site/.complete"
fi
PYTHONPATH="$site" "$VENV/bin/python" -m pytest --full tests/services "$@"
