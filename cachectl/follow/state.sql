-- name: access
SELECT has_schema_privilege(n.oid, 'USAGE') AND bool_and(has_table_privilege(c.oid, 'SELECT'))
FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
WHERE n.nspname = 'cachectl' AND c.relname IN ('state', 'followed', 'filters')
GROUP BY n.oid

-- name: version
SELECT version FROM cachectl.state

-- name: setup
-- Whole rows, so that it reads the columns of each version of the schema.
SELECT (to_jsonb(s) || jsonb_build_object(
  'silent_s', extract(epoch FROM clock_timestamp() - seen_at),
  'behind_s', extract(epoch FROM clock_timestamp() - caught_up_at),
  'outbox_file', pg_relation_filenode(to_regclass('cachectl.outbox'))::bigint,
  'grants', (
    SELECT n.xmin || '/' || c.xmin FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass('cachectl.outbox')),
  'started', extract(epoch FROM pg_postmaster_start_time())::text,
  'slot', 'cachectl_' || installation || '_' || (
    SELECT oid FROM pg_database WHERE datname = current_database()),
  'publication_oid', (SELECT oid::bigint FROM pg_publication WHERE pubname = 'cachectl'),
  'publication', (
    SELECT oid || '/' || xmin FROM pg_publication WHERE pubname = 'cachectl'
      AND pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot),
  'tables', ARRAY(
    SELECT to_jsonb(t) - 'seen' - 'colon_values' || jsonb_build_object(
      'has_triggers', to_regproc('cachectl.capture_' || t.id) IS NOT NULL,
      'recording', NOT EXISTS (
        SELECT FROM pg_proc WHERE oid = to_regproc('cachectl.capture_' || t.id) AND NOT (
          has_schema_privilege(proowner, 'cachectl', 'USAGE')
          AND has_table_privilege(proowner, to_regclass('cachectl.outbox'), 'INSERT'))),
      'filters', ARRAY(
        SELECT to_json(f) FROM cachectl.filters f WHERE table_id = t.id ORDER BY name))
    FROM cachectl.followed t ORDER BY schema, name)
))::text
FROM cachectl.state s

-- name: has_event_trigger
SELECT count(*) = 2 FROM pg_event_trigger
WHERE evtname IN ('cachectl_before_ddl', 'cachectl_after_ddl') AND evtenabled = 'A'

-- name: oldest
SELECT min(id) FROM cachectl.outbox

-- name: take
-- No SKIP LOCKED: a short batch must mean that nothing committed is left.
WITH taken AS (
  DELETE FROM cachectl.outbox
  WHERE id = ANY (ARRAY(SELECT id FROM cachectl.outbox WHERE id > %s ORDER BY id LIMIT %s))
  RETURNING id, table_id, before, after)
SELECT max(id), json_agg(json_build_array(table_id, before, after))::text FROM taken

-- name: span
SELECT coalesce(max(id) - min(id) + 1, 0) FROM cachectl.outbox

-- name: backlog
SELECT count(*), extract(epoch FROM clock_timestamp() - min(at))::float8
FROM (SELECT at FROM cachectl.outbox ORDER BY id LIMIT %s) AS oldest

-- name: heartbeat
UPDATE cachectl.state SET
  leader = %(leader)s, seen_at = clock_timestamp(), lease_s = %(lease_s)s,
  batches = %(batches)s, servers = %(servers)s,
  caught_up_at = CASE WHEN %(caught_up)s THEN now() ELSE caught_up_at END

-- name: resign
UPDATE cachectl.state SET leader = NULL WHERE leader = %s

-- name: save_filter
UPDATE cachectl.filters
SET epoch = %(epoch)s, batches = %(batches)s, error_rate = %(error_rate)s, capacity = %(capacity)s,
  counting = %(counting)s, lowering = %(lowering)s
WHERE name = %(name)s

-- name: new_epoch
UPDATE cachectl.filters SET epoch = epoch + 1 WHERE table_id = %s

-- name: colon_values
SELECT colon_values FROM cachectl.followed WHERE id = %s

-- name: add_colon_values
UPDATE cachectl.followed SET colon_values = colon_values || %s WHERE id = %s

-- name: seen
SELECT id, coalesce((seen ->> 'format')::int, 1), seen::text FROM cachectl.followed
WHERE seen IS NOT NULL

-- name: save_seen
UPDATE cachectl.followed SET seen = %s::jsonb WHERE id = %s

-- name: let_go
SET LOCAL lock_timeout = 100;
ALTER PUBLICATION cachectl DROP TABLE ONLY {table};
UPDATE cachectl.followed SET seen = seen || jsonb_build_object('mendable', true)
WHERE schema = {schema} AND name = {name}

-- name: mend
-- Under deadlock_timeout in all, so that a deadlock's victim is never the application.
SET LOCAL lock_timeout = 100; SET LOCAL statement_timeout = 750; SELECT {function}()

-- name: add_sweeps
INSERT INTO cachectl.sweeps (table_id, template, prefix)
SELECT * FROM unnest(%s::text[], %s::text[], %s::text[])

-- name: sweeps
SELECT id, table_id, template, prefix FROM cachectl.sweeps
WHERE (prefix IS NULL) = %s ORDER BY id LIMIT %s

-- name: count_sweeps
SELECT count(*) FROM cachectl.sweeps

-- name: end_sweeps
WITH ended AS (DELETE FROM cachectl.sweeps WHERE id = ANY (%s::bigint[]))
UPDATE cachectl.state SET batches = greatest(batches, %s)

-- name: forget_swept
UPDATE cachectl.followed t SET seen = seen - 'former_kinds' - 'unswept_since'
WHERE id = ANY (%s::text[])
  AND NOT EXISTS (SELECT FROM cachectl.sweeps WHERE table_id = t.id AND prefix IS NULL)

-- name: find_colon_values
SELECT substr(sha256(convert_to(value, 'UTF8')), 1, 8) FROM (
      SELECT DISTINCT rtrim(value) AS value
      FROM (SELECT ARRAY[{texts}] FROM {table} LIMIT {most_rows}) AS sample (texts),
        unnest(texts) AS value
      WHERE strpos(value, ':') > 0 LIMIT {most_values}) AS found_values
