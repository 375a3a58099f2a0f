DO $cachectl$
DECLARE
  lagging record;
  part regclass;
  give_up_at timestamptz;
  colon_digests bytea[];
BEGIN
  SET LOCAL lock_timeout = '15s';
  -- Waits for the follower's batch, and for any other install.
  PERFORM pg_advisory_xact_lock(7161114182524564588);
  -- The table's writers queue behind this, so the wait is short.
  SET LOCAL lock_timeout = '750ms';
  give_up_at := clock_timestamp() + '750ms';
  LOCK ONLY "public"."users" IN SHARE ROW EXCLUSIVE MODE;
  -- The timeout is for each lock, so partitions share what is left of it.
  FOR part IN SELECT relid FROM pg_partition_tree('public.users') LOOP
    PERFORM set_config('lock_timeout', greatest(1, ceil(1000 *
      extract(epoch FROM give_up_at - clock_timestamp())))::text, true);
    EXECUTE format('LOCK ONLY %s IN SHARE ROW EXCLUSIVE MODE', part);
  END LOOP;
  SET LOCAL lock_timeout = '750ms';

  IF to_regclass('cachectl.state') IS NULL THEN
    CREATE SCHEMA IF NOT EXISTS cachectl;
    CREATE TABLE cachectl.state (
      version int PRIMARY KEY,
      installation text NOT NULL DEFAULT left(gen_random_uuid()::text, 8),
      leader text, seen_at timestamptz, caught_up_at timestamptz,
      lease_s float8, batches bigint NOT NULL DEFAULT 0,
      servers text[] NOT NULL DEFAULT ARRAY[]::text[]);
    INSERT INTO cachectl.state VALUES (1);
    CREATE TABLE cachectl.followed (
      id text PRIMARY KEY, schema text NOT NULL, name text NOT NULL,
      evict text[] NOT NULL, columns text[] NOT NULL, seen jsonb);
    CREATE TABLE cachectl.filters (
      name text PRIMARY KEY,
      table_id text NOT NULL REFERENCES cachectl.followed ON DELETE CASCADE,
      columns text[] NOT NULL, error_rate float8, capacity bigint,
      owner text NOT NULL DEFAULT left(gen_random_uuid()::text, 8),
      epoch int NOT NULL DEFAULT 0, batches bigint NOT NULL DEFAULT 0);
    CREATE TABLE cachectl.sweeps (
      id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
      table_id text NOT NULL REFERENCES cachectl.followed ON DELETE CASCADE,
      template text NOT NULL, prefix text);
  END IF;
  IF EXISTS (SELECT FROM cachectl.state WHERE version = 1) THEN
    ALTER TABLE cachectl.state ADD wal_position bigint, ADD wal_timeline text,
      ADD wal_publication bigint, ADD wal_epoch int NOT NULL DEFAULT 0;
    ALTER TABLE cachectl.followed
      ADD IF NOT EXISTS ignored text[] NOT NULL DEFAULT ARRAY[]::text[],
      ADD source text NOT NULL DEFAULT 'outbox',
      ADD leaving_wal boolean NOT NULL DEFAULT false,
      ADD colon_values bytea NOT NULL DEFAULT '';
    ALTER TABLE cachectl.filters
      ADD counting boolean NOT NULL DEFAULT false, ADD lowering bigint;
    UPDATE cachectl.state SET version = 2;
  ELSIF NOT EXISTS (SELECT FROM cachectl.state WHERE version = 2) THEN
    RAISE 'the schema cachectl is of another version, or is empty';
  END IF;
  IF to_regclass('cachectl.outbox') IS NULL THEN
    -- A vacuum that truncates would make the application's writes wait.
    CREATE TABLE cachectl.outbox (
      id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
      at timestamptz NOT NULL DEFAULT clock_timestamp(),
      table_id text NOT NULL, before jsonb, after jsonb
    ) WITH (vacuum_truncate = false, autovacuum_vacuum_cost_delay = 0,
      autovacuum_vacuum_scale_factor = 0,
      autovacuum_vacuum_threshold = 1000);
  END IF;

  IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = 'cachectl') THEN
    CREATE PUBLICATION cachectl;
  END IF;
  IF EXISTS (SELECT FROM pg_publication WHERE pubname = 'cachectl' AND NOT (
    pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot))
  THEN
    ALTER PUBLICATION cachectl SET (publish_via_partition_root = false,
      publish = 'insert, update, delete, truncate');
  END IF;
  -- From Postgres 18, leaving them out fails writes under REPLICA IDENTITY FULL.
  IF (SELECT to_jsonb(p) ->> 'pubgencols' FROM pg_publication p
    WHERE pubname = 'cachectl') <> 's'
  THEN
    ALTER PUBLICATION cachectl SET (publish_generated_columns = stored);
  END IF;
  IF EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
    WHERE pubname = 'cachectl' AND prrelid = 'public.users'::regclass
      AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') <> '')
  THEN
    ALTER PUBLICATION cachectl DROP TABLE ONLY "public"."users";
  END IF;
  IF NOT EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
      WHERE pubname = 'cachectl' AND prrelid = 'public.users'::regclass) THEN
    ALTER PUBLICATION cachectl ADD TABLE ONLY "public"."users";
  END IF;
  -- If Postgres would now refuse the application's writes, this undoes it all.
  FOR part IN SELECT relid FROM pg_partition_tree('public.users') WHERE isleaf
    UNION SELECT oid FROM pg_class WHERE oid = 'public.users'::regclass AND relkind = 'r'
  LOOP
    EXECUTE format('EXPLAIN DELETE FROM ONLY %s', part);
    EXECUTE format('EXPLAIN UPDATE ONLY %s SET %I = DEFAULT', part, 'id');
  END LOOP;
  -- Triggers stay until a slot keeps the WAL.
  IF to_regproc('cachectl.capture_3ab2afaa9e') IS NOT NULL AND EXISTS (
    SELECT FROM cachectl.state, pg_replication_slots
    WHERE slot_name = 'cachectl_' || installation || '_' || (
      SELECT oid FROM pg_database WHERE datname = current_database()) AND wal_status <> 'lost' AND wal_position IS NOT NULL
      AND wal_publication = (SELECT oid::bigint FROM pg_publication WHERE pubname = 'cachectl'))
  THEN
    DROP FUNCTION cachectl.capture_3ab2afaa9e() CASCADE;
  END IF;
  -- A follower that is not yet reading the WAL must not take its silence for rest.
  INSERT INTO cachectl.outbox (table_id) VALUES ('');

  INSERT INTO cachectl.followed VALUES ('3ab2afaa9e', 'public', 'users',
    ARRAY['user:{id}']::text[],
    ARRAY['id']::text[])
  ON CONFLICT (id) DO UPDATE
    SET evict = excluded.evict, columns = excluded.columns;
  UPDATE cachectl.followed SET source = 'wal', ignored = ARRAY[]::text[],
    colon_values = colon_values || (
      SELECT coalesce(string_agg(digest, ''), '') FROM unnest(colon_digests) AS digest
      WHERE position(digest IN colon_values) = 0)
  WHERE id = '3ab2afaa9e';
  DELETE FROM cachectl.filters
    WHERE table_id = '3ab2afaa9e' AND name <> ALL (ARRAY['users']::text[]);
  FOR part IN SELECT prrelid FROM cachectl.state s, pg_publication p
    JOIN pg_publication_rel r ON r.prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pubname = 'cachectl' AND s.version > 1 AND NOT EXISTS (
      SELECT FROM cachectl.followed t
      WHERE (t.schema, t.name, to_jsonb(t) ->> 'source') = (nspname, relname, 'wal'))
  LOOP
    EXECUTE format('ALTER PUBLICATION cachectl DROP TABLE ONLY %s', part);
  END LOOP;
  INSERT INTO cachectl.filters
  VALUES ('users', '3ab2afaa9e', ARRAY['id']::text[])
  ON CONFLICT (name) DO UPDATE
    SET table_id = excluded.table_id, columns = excluded.columns;
END $cachectl$;
