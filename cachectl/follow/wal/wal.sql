-- name: slots
SELECT json_build_object(
  'name', slot_name, 'reader', active_pid,
  'lost', wal_status = 'lost' OR coalesce(to_jsonb(s) ->> 'invalidation_reason', '') <> '',
  'confirmed', (confirmed_flush_lsn - '0/0')::bigint,
  'retained_bytes', coalesce(greatest(pg_current_wal_lsn() - restart_lsn, 0), 0)::bigint,
  'limit_bytes', nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1)
)::text
FROM pg_replication_slots s
WHERE database = current_database() AND slot_name ~ '^cachectl_[0-9a-f]{8}_[0-9]+$'

-- name: timeline
SELECT system_identifier || '/' || left(pg_walfile_name(pg_current_wal_lsn()), 8)
FROM pg_control_system()

-- name: end_reader
SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity
WHERE pid = %s AND application_name = %s

-- name: start
UPDATE cachectl.state
SET wal_position = %s, wal_timeline = %s, wal_epoch = wal_epoch + 1,
  wal_publication = (SELECT oid FROM pg_publication WHERE pubname = 'cachectl')::bigint

-- name: advance
UPDATE cachectl.state SET wal_position = %s

-- name: drained
UPDATE cachectl.followed SET leaving_wal = false WHERE leaving_wal

-- name: horizon
-- A commit that does not wait for its flush is visible before it is streamed. The commit of an
-- empty message flushes it, without waiting for any standby.
SELECT (CASE WHEN pg_current_wal_flush_lsn() >= written THEN written
  WHEN set_config('synchronous_commit', 'local', true) = 'local'
  THEN pg_logical_emit_message(true, 'cachectl', '') END - '0/0')::bigint
FROM pg_current_wal_insert_lsn() AS written

-- name: followers
SELECT t.id FROM cachectl.followed t
JOIN pg_namespace n ON n.nspname = t.schema
JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, t.name)
WHERE c.oid = %(oid)s::oid OR c.oid IN (SELECT pg_partition_ancestors(%(oid)s::oid))

-- name: server
SELECT json_build_object(
  'wal_level', current_setting('wal_level'),
  'unlimited', current_setting('max_slot_wal_keep_size') = '-1',
  'free_slots', current_setting('max_replication_slots')::int
    - (SELECT count(*) FROM pg_replication_slots),
  'role', quote_ident(current_user),
  'database', quote_ident(current_database()),
  'owns_table', (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = %(oid)s::oid),
  'owns_publication', (
    SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %(publication)s),
  'may_create', has_database_privilege(current_database(), 'CREATE'),
  'column_lists', EXISTS (
    SELECT FROM pg_publication_rel r
    WHERE prrelid = ANY (%(members)s::oid[]) AND to_jsonb(r) ->> 'prattrs' IS NOT NULL),
  'other_publications', EXISTS (
    SELECT FROM pg_publication_tables p
    JOIN pg_namespace n ON n.nspname = p.schemaname
    JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, p.tablename)
    WHERE pubname <> %(publication)s AND c.oid = ANY (%(members)s::oid[]))
)::text
