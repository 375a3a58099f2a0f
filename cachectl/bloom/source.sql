-- name: pages
-- Of each table that holds rows. NULL for one that cannot be read by page, such as a foreign one.
SELECT CASE WHEN relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
  THEN pg_relation_size(oid) / current_setting('block_size')::bigint END
FROM pg_class WHERE oid = ANY ({members}::oid[]) AND relkind <> 'p'

-- name: sample
-- No REPEATABLE: one seed would pick the same page numbers in every partition.
SELECT count(*) FROM {table} TABLESAMPLE SYSTEM ({percent}) WHERE {where}

-- name: page_range
-- This reads those pages of every partition, and needs no grant on any.
SELECT {joined} FROM {table} WHERE ctid >= {first}::tid AND ctid < {end}::tid AND {where}

-- name: collation
-- The outer join yields a row to ask about without running the query.
SELECT coalesce((
  SELECT collisdeterministic FROM pg_collation
  WHERE oid = pg_collation_for(source.{column})::regcollation), false)
FROM (SELECT) AS one LEFT JOIN (SELECT * FROM {rows} LIMIT 0) AS source ON true

-- name: type_name
SELECT CASE typtype WHEN 'e' THEN 'enum' ELSE format_type(oid, NULL) END
FROM pg_type WHERE oid = %s::oid

-- name: secret
SELECT system_identifier::text FROM pg_control_system()

-- name: this_transaction
SELECT pid, virtualxid FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'virtualxid'

-- name: give_way
SET LOCAL statement_timeout = 0; SET LOCAL role = none;
DO $$
DECLARE
  in_the_way int := 0; blocks boolean; stalled boolean; asked timestamptz; was_asked timestamptz;
  moved_at timestamptz := clock_timestamp();
BEGIN
  LOOP
    PERFORM pg_sleep(0.2), pg_stat_clear_snapshot();
    SELECT bool_or(NOT granted AND locktype = 'relation' AND {pid} = ANY (pg_blocking_pids(pid)))
    INTO blocks FROM pg_locks
    HAVING bool_or(pid = {pid} AND virtualxid = {transaction});
    EXIT WHEN NOT FOUND;
    in_the_way := CASE WHEN blocks THEN in_the_way + 1 ELSE 0 END;
    SELECT wait_event_type = 'Client', query_start INTO stalled, asked
    FROM pg_stat_get_activity({pid});
    IF stalled IS NOT TRUE OR asked IS DISTINCT FROM was_asked THEN
      moved_at := clock_timestamp();
      was_asked := asked;
    END IF;
    IF in_the_way > 2 THEN
      PERFORM pg_terminate_backend({pid});
      RAISE 'cachectl ended its scan of a table, to let a migration go first';
    ELSIF clock_timestamp() > moved_at + make_interval(secs => {frozen_s}) THEN
      PERFORM pg_terminate_backend({pid});
      RAISE 'cachectl ended its scan of a table, which had stood still with a lock held';
    END IF;
  END LOOP;
END $$
