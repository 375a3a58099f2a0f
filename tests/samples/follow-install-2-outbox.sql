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

  CREATE OR REPLACE FUNCTION cachectl.capture_3ab2afaa9e() RETURNS trigger
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
  SET DateStyle = 'ISO' SET bytea_output = 'hex' AS $cachectl_body$
  DECLARE
    was jsonb; becomes jsonb; field text; old_text text; new_text text;
  BEGIN
    IF TG_LEVEL = 'ROW' THEN
      BEGIN
        -- concat, since a cast could run someone else's code as this role.
        IF TG_OP <> 'INSERT' THEN
          was := jsonb_build_object(
            'id',
            CASE WHEN OLD."id" IS NOT NULL THEN concat(OLD."id") END);
        END IF;
        IF TG_OP <> 'DELETE' THEN
          becomes := jsonb_build_object(
            'id',
            CASE WHEN NEW."id" IS NOT NULL THEN concat(NEW."id") END);
        END IF;
      EXCEPTION WHEN OTHERS THEN
        -- A column was renamed, dropped or retyped. Record what is left.
        IF TG_OP <> 'INSERT' THEN was := jsonb_build_object(); END IF;
        IF TG_OP <> 'DELETE' THEN becomes := jsonb_build_object(); END IF;
        FOREACH field IN ARRAY ARRAY['id']::text[] LOOP
          BEGIN
            EXECUTE format('SELECT
              CASE WHEN ($1).%1$I IS NOT NULL THEN concat(($1).%1$I) END,
              CASE WHEN ($2).%1$I IS NOT NULL THEN concat(($2).%1$I) END',
              field) INTO old_text, new_text USING OLD, NEW;
            was := was || jsonb_build_object(field, old_text);
            becomes := becomes || jsonb_build_object(field, new_text);
          EXCEPTION WHEN OTHERS THEN NULL;
          END;
        END LOOP;
      END;
    END IF;
    -- With no outbox that it can write to, the application's write goes on.
    IF has_schema_privilege('cachectl', 'USAGE') THEN
      -- A subscriber that is sent the outbox too must leave its ids to the publisher.
      IF has_table_privilege(to_regclass('cachectl.outbox'), 'INSERT') AND NOT EXISTS (
        SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass('cachectl.outbox'))
      THEN
        LOOP  -- once it stands alone, the ids that it was sent are skipped
          INSERT INTO cachectl.outbox (table_id, before, after)
          VALUES ('3ab2afaa9e', was, becomes) ON CONFLICT DO NOTHING;
          EXIT WHEN FOUND;
        END LOOP;
      END IF;
    END IF;
    RETURN NULL;
  END $cachectl_body$;
  IF NOT (SELECT has_schema_privilege(proowner, 'cachectl', 'USAGE')
      AND has_table_privilege(proowner, 'cachectl.outbox', 'INSERT')
    FROM pg_proc WHERE oid = 'cachectl.capture_3ab2afaa9e'::regproc)
  THEN
    ALTER FUNCTION cachectl.capture_3ab2afaa9e() OWNER TO CURRENT_USER;
  END IF;
  -- The table's owner needs the function in order to add partitions.
  REVOKE ALL ON FUNCTION cachectl.capture_3ab2afaa9e() FROM PUBLIC;
  EXECUTE format(
    'GRANT EXECUTE ON FUNCTION cachectl.capture_3ab2afaa9e() TO %s', (
    SELECT relowner::regrole FROM pg_class
    WHERE oid = 'public.users'::regclass));

  BEGIN
    CREATE TRIGGER cachectl_3ab2afaa9e
    AFTER INSERT OR UPDATE OR DELETE ON "public"."users"
    FOR EACH ROW EXECUTE FUNCTION cachectl.capture_3ab2afaa9e();
  EXCEPTION WHEN duplicate_object THEN NULL;
  END;
  BEGIN
    CREATE TRIGGER cachectl_3ab2afaa9e_truncate
    AFTER TRUNCATE ON "public"."users"
    EXECUTE FUNCTION cachectl.capture_3ab2afaa9e();
  EXCEPTION WHEN duplicate_object THEN NULL;
  END;
  -- ALWAYS also covers logical replication and session_replication_role.
  LOOP
    SELECT tgrelid::regclass, tgname INTO lagging FROM pg_trigger
    WHERE tgfoid = 'cachectl.capture_3ab2afaa9e'::regproc
      AND tgenabled <> 'A'
    ORDER BY tgparentid LIMIT 1;  -- a parent passes it on to its partitions
    EXIT WHEN NOT FOUND;
    EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I',
      lagging.tgrelid, lagging.tgname);
  END LOOP;
  -- What is already in the WAL still comes from there.
  UPDATE cachectl.followed SET leaving_wal = true WHERE id = '3ab2afaa9e' AND source = 'wal';

  INSERT INTO cachectl.followed VALUES ('3ab2afaa9e', 'public', 'users',
    ARRAY['user:{id}']::text[],
    ARRAY['id']::text[])
  ON CONFLICT (id) DO UPDATE
    SET evict = excluded.evict, columns = excluded.columns;
  UPDATE cachectl.followed SET source = 'outbox', ignored = ARRAY[]::text[],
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
