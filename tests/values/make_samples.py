"""Rewrites samples.json with what real libraries store for the rows of schema.sql.

    apt-get install ruby-activerecord ruby-pg ruby-redis php-cli php-igbinary php-pgsql php-redis \\
        php-illuminate-cache php-illuminate-database php-illuminate-redis php-symfony-cache
    npm install --prefix .venv/node keyv @keyv/redis @keyv/compress-brotli @keyv/compress-gzip \\
        ioredis pg
    .venv/bin/pip install cachelib django-redis dogpile.cache lz4 msgpack
    .venv/bin/python -m tests.values.make_samples

A key is `<sample>:<id>`. It holds a row, unless the name ends in `.name`, `.stock` or `.list`.
"""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg

from cachectl.sandbox import Sandbox
from tests.support import ROOT

HERE = Path(__file__).parent
NODE_MODULES = {"NODE_PATH": str(ROOT / ".venv/node/node_modules")}
WRITERS = {
    "rails.rb": "ruby",
    "laravel_symfony.php": "php",
    "node.cjs": "node",
    "python_libraries.py": sys.executable,
}


def main():
    with Sandbox() as sandbox:
        server, postgres = sandbox.redis(), sandbox.postgres()
        client = server.client()
        client.config_set("maxmemory-policy", "noeviction")  # Symfony's tags insist on it
        with psycopg.connect(postgres.dsn, autocommit=True) as db:
            db.execute((HERE / "schema.sql").read_text())
        for name, program in WRITERS.items():
            command = [program, HERE / "writers" / name, server.url, postgres.dsn]
            subprocess.run(command, check=True, env=os.environ | NODE_MODULES | {"TZ": "UTC"})
        samples = {}
        for key in sorted(client.scan_iter("*:[12]")):
            if client.type(key) == b"hash":
                samples[key.decode()] = {
                    n.decode(): v.decode() for n, v in client.hgetall(key).items()
                }
            else:
                samples[key.decode()] = base64.b64encode(client.get(key)).decode()
    (HERE / "samples.json").write_text(json.dumps(samples, indent=0) + "\n")


if __name__ == "__main__":
    main()
