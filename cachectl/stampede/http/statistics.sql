-- Each names a view that starts with pg_stat_, which is how our own statements are left out.

-- name: extension
SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace
WHERE extname = 'pg_stat_statements'

-- name: sees_all
SELECT pg_has_role('pg_read_all_stats', 'USAGE')
    AND current_setting('pg_stat_statements.track') <> 'none'
FROM pg_stat_database LIMIT 1

-- name: statements
-- What a driver sends to set up or test a connection is no call of the application's.
SELECT (
    SELECT coalesce(sum(calls), 0)
    FROM {schema}.pg_stat_statements, regexp_replace(query, '/\*.*?\*/', ' ', 'g') AS bare
    WHERE toplevel AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND bare !~* '\m(pg_stat_|cachectl\.)|\mfrom\s+(pg_catalog\.)?pg_(type|namespace|settings)\M'
      AND bare !~* '^\s*(begin|start|commit|end|rollback|abort|savepoint|release|set|reset|show|discard|deallocate|unlisten|close)\M'
      AND bare !~* '^\s*select\s+(\$1|(pg_catalog\.)?(set_config|version|current_schema|current_setting|pg_advisory_unlock_all)\([^()]*\))(\s+as\s+\S+)?\s*;?\s*$'
), stats_reset, dealloc FROM {schema}.pg_stat_statements_info

-- name: is_busy
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
  AND state = 'active'

-- name: sessions
-- Those that may hold counts, and those whose state this role may not see.
SELECT count(*) FILTER (WHERE backend_type = 'client backend' AND (
           state <> 'idle' OR state_change > clock_timestamp() - make_interval(secs => %s))),
       count(*) FILTER (WHERE state IS NULL OR state = 'disabled')
FROM pg_stat_activity
WHERE datname = current_database() AND usesysid IS NOT NULL AND pid <> pg_backend_pid()

-- name: counts
-- Logging in is a transaction too.
SELECT xact_commit + xact_rollback - sessions,
       (SELECT coalesce(sum(seq_scan + coalesce(idx_scan, 0)), 0) FROM pg_stat_user_tables
        WHERE schemaname <> 'cachectl'),
       active_time
FROM pg_stat_database WHERE datname = current_database()
