#!/usr/bin/env bash
# Real PostgreSQL, Redis, gRPC, SFTP and S3 servers, and the clients and SDKs that services use. Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

need pg_ctlcluster postgresql
need redis-server redis-server
need ip iproute2
need unshare util-linux
need_minio

packages=(asyncpg 'psycopg[binary]' psycopg2-binary 'sqlalchemy[asyncio]' pymysql pymongo redis
    mysql-connector-python grpcio websockets openai anthropic requests boto3 azure-core google-api-core fastapi uvicorn
    obstore paramiko)
site="$CACHE/services-$(cksum <<<"${packages[*]}" | cut -d' ' -f1)"
if [[ ! -e "$site/.complete" ]]; then
    rm -rf "$site"
    # pip would take a minute over these.
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --upgrade --target "$CACHE/uv" uv
    "$CACHE/uv/bin/uv" pip install --quiet --python "$VENV/bin/python" --target "$site" "${packages[@]}"
    touch "$site/.complete"
fi
# As in the cloud bed, the object store and its clients get a network with nothing but loopback.
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" unshare -n sh -c 'ip link set lo up && exec "$@"' sh \
    "$VENV/bin/python" -m pytest --full tests/services "$@"
