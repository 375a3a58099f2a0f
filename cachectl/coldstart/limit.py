"""How many loads the database can take at once."""

from dataclasses import dataclass
from typing import Literal

# A session with no database or no user is a background process, which takes no client's place.
# Any role may see those two columns. Our own session will have ended.
_ROOM = """
WITH others AS (
  SELECT * FROM pg_stat_activity
  WHERE datid IS NOT NULL AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
    AND coalesce(backend_type, 'client backend') = 'client backend'
)
SELECT current_setting('max_connections')::int
         - current_setting('superuser_reserved_connections')::int
         - coalesce(current_setting('reserved_connections', true)::int, 0),
       (SELECT count(*) FROM others),
       datconnlimit,
       (SELECT count(*) FROM others WHERE datid = d.oid)
FROM pg_database d WHERE datname = current_database()
"""


@dataclass(frozen=True)
class LoadLimit:
    loads: int
    source: Literal["postgres", "option"]
    meaning: str


def given_limit(loads: int) -> LoadLimit:
    return LoadLimit(loads, "option", "from --limit")


def free_connections(dsn: str) -> LoadLimit:
    from cachectl.servers.postgres import connect

    with connect(dsn) as db:
        allowed, used, allowed_here, used_here = db.execute(_ROOM).fetchall()[0]
    whose = "Postgres"
    if allowed_here >= 0 and allowed_here - used_here < allowed - used:
        allowed, used, whose = allowed_here, used_here, "this database"
    meaning = f"the number of free connections ({whose} allows {allowed:,}, and {used:,} are open)"
    return LoadLimit(max(allowed - used, 0), "postgres", meaning)
