-- name: install
DO {quote}
DECLARE
  lagging record;
  part regclass;
  give_up_at timestamptz;
  colon_digests bytea[];
BEGIN
  SET LOCAL lock_timeout = '15s';
  SET LOCAL jit = off;
{find_colons}  -- Waits for the follower's batch, and for any other install.
  PERFORM pg_advisory_xact_lock({lock});
  -- The table's writers queue behind this, so the wait is short.
  SET LOCAL lock_timeout = {lock_timeout};
  give_up_at := clock_timestamp() + {lock_timeout};
  LOCK ONLY {table} IN SHARE ROW EXCLUSIVE MODE;
  -- The timeout is for each lock, so partitions share what is left of it.
  FOR part IN SELECT relid FROM pg_partition_tree({label}) LOOP
    PERFORM set_config('lock_timeout', greatest(1, ceil(1000 *
      extract(epoch FROM give_up_at - clock_timestamp())))::text, true);
    EXECUTE format('LOCK ONLY %s IN SHARE ROW EXCLUSIVE MODE', part);
  END LOOP;
  SET LOCAL lock_timeout = {lock_timeout};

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
    UPDATE cachectl.state SET version = {version};
  ELSIF NOT EXISTS (SELECT FROM cachectl.state WHERE version = {version}) THEN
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

  {source_steps}

  INSERT INTO cachectl.followed VALUES ({id}, {schema}, {name},
    {evict},
    {columns})
  ON CONFLICT (id) DO UPDATE
    SET evict = excluded.evict, columns = excluded.columns;
  UPDATE cachectl.followed SET source = {source}, ignored = {ignored},
    colon_values = colon_values || (
      SELECT coalesce(string_agg(digest, ''), '') FROM unnest(colon_digests) AS digest
      WHERE position(digest IN colon_values) = 0)
  WHERE id = {id};
  DELETE FROM cachectl.filters
    WHERE table_id = {id} AND name <> ALL ({filter_names});
  {unpublish_others}
{last_steps}END {quote};

-- name: triggers
CREATE OR REPLACE FUNCTION {function}() RETURNS trigger
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
  SET DateStyle = 'ISO' SET bytea_output = 'hex' AS {inner_quote}
  DECLARE
    was jsonb; becomes jsonb; field text; old_text text; new_text text;
  BEGIN
{skip}    IF TG_LEVEL = 'ROW' THEN
      BEGIN
        -- concat, since a cast could run someone else's code as this role.
        IF TG_OP <> 'INSERT' THEN
          was := jsonb_build_object({old_fields});
        END IF;
        IF TG_OP <> 'DELETE' THEN
          becomes := jsonb_build_object({new_fields});
        END IF;
      EXCEPTION WHEN OTHERS THEN
        -- A column was renamed, dropped or retyped. Record what is left.
        IF TG_OP <> 'INSERT' THEN was := jsonb_build_object(); END IF;
        IF TG_OP <> 'DELETE' THEN becomes := jsonb_build_object(); END IF;
        FOREACH field IN ARRAY {columns} LOOP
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
    IF {wanted}has_schema_privilege('cachectl', 'USAGE') THEN
      -- A subscriber that is sent the outbox too must leave its ids to the publisher.
      IF has_table_privilege(to_regclass('cachectl.outbox'), 'INSERT') AND NOT EXISTS (
        SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass('cachectl.outbox'))
      THEN
        LOOP  -- once it stands alone, the ids that it was sent are skipped
          INSERT INTO cachectl.outbox (table_id, before, after)
          VALUES ({id}, was, becomes) ON CONFLICT DO NOTHING;
          EXIT WHEN FOUND;
        END LOOP;
      END IF;
    END IF;
    RETURN NULL;
  END {inner_quote};
  IF NOT (SELECT has_schema_privilege(proowner, 'cachectl', 'USAGE')
      AND has_table_privilege(proowner, 'cachectl.outbox', 'INSERT')
    FROM pg_proc WHERE oid = '{function}'::regproc)
  THEN
    ALTER FUNCTION {function}() OWNER TO CURRENT_USER;
  END IF;
  -- The table's owner needs the function in order to add partitions.
  REVOKE ALL ON FUNCTION {function}() FROM PUBLIC;
  EXECUTE format(
    'GRANT EXECUTE ON FUNCTION {function}() TO %s', (
    SELECT relowner::regrole FROM pg_class
    WHERE oid = {label}::regclass));

  {attach_triggers}
  -- What is already in the WAL still comes from there.
  UPDATE cachectl.followed SET leaving_wal = true WHERE id = {id} AND source = 'wal';

-- name: attach_triggers
-- A table that had the name before would go on reporting its rows as this one's.
  FOR lagging IN SELECT tgrelid::regclass, tgname FROM pg_trigger
    WHERE tgfoid = to_regproc('{function}') AND tgparentid = 0
      AND tgrelid <> to_regclass({label})
  LOOP
    EXECUTE format('DROP TRIGGER %I ON %s', lagging.tgname, lagging.tgrelid);
  END LOOP;
  BEGIN
    CREATE TRIGGER {row_trigger}
    AFTER INSERT OR UPDATE OR DELETE ON {table}
    FOR EACH ROW EXECUTE FUNCTION {function}();
  EXCEPTION WHEN duplicate_object THEN NULL;
  END;
  BEGIN
    CREATE TRIGGER {truncate_trigger}
    AFTER TRUNCATE ON {table}
    EXECUTE FUNCTION {function}();
  EXCEPTION WHEN duplicate_object THEN NULL;
  END;
  -- ALWAYS also covers logical replication and session_replication_role.
  LOOP
    SELECT tgrelid::regclass, tgname INTO lagging FROM pg_trigger
    WHERE tgfoid = to_regproc('{function}') AND tgenabled {lagging}
    ORDER BY tgparentid LIMIT 1;  -- a parent passes it on to its partitions
    EXIT WHEN NOT FOUND;
    EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I',
      lagging.tgrelid, lagging.tgname);
  END LOOP;

-- name: mend
-- The follower calls this after a migration has swapped the table, or its primary key.
  CREATE OR REPLACE FUNCTION {mend}() RETURNS void
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {inner_quote}
  DECLARE
    lagging record; part regclass;
  BEGIN
  IF NOT has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user),
    'cachectl.state', 'UPDATE')
  THEN
    RAISE insufficient_privilege USING MESSAGE = 'only a follower may mend';
  END IF;
  {steps}
  END {inner_quote};
  GRANT EXECUTE ON FUNCTION {mend}() TO PUBLIC;

-- name: mend_publication
IF {is_published} THEN
    {let_go}
    RETURN;
  END IF;
  {unpublish_others}
  -- An open transaction's earlier writes would not be sent, and it could commit after the sweep.
  LOCK {table} IN SHARE ROW EXCLUSIVE MODE;
  ALTER PUBLICATION cachectl ADD TABLE ONLY {table};
  -- By the catalog alone: planning a write would run the table owner's code as this role.
  IF EXISTS ({unwritable}) THEN
    RAISE 'Postgres would refuse updates, for lack of a replica identity';
  END IF;

-- name: unwritable
SELECT nspname, relname FROM pg_publication p
      JOIN pg_publication_rel r ON r.prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
      JOIN pg_namespace n ON n.oid = relnamespace
      WHERE pubname = 'cachectl' AND pg_has_role(pubowner, 'USAGE') AND EXISTS (
        WITH RECURSIVE tree (oid) AS (
          SELECT c.oid UNION ALL SELECT inhrelid FROM tree, pg_inherits WHERE inhparent = tree.oid)
        SELECT FROM tree JOIN pg_class m USING (oid)
        WHERE m.relkind = 'r' AND (m.oid = c.oid OR m.relispartition) AND CASE m.relreplident
          WHEN 'f' THEN EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = m.oid AND attgenerated = 'v')
          ELSE NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = m.oid AND indisvalid AND indimmediate
              AND CASE m.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
          END)

-- name: let_go
-- Postgres refuses to update a published table that has no replica identity.
    FOR lagging IN {unwritable}
    LOOP
      EXECUTE format('ALTER PUBLICATION cachectl DROP TABLE ONLY %I.%I',
        lagging.nspname, lagging.relname);
    END LOOP;

-- name: event_trigger
-- It notes what each command does to a followed table, since a later one can hide that.
  BEGIN
    -- It writes to the outbox as this role, so a lesser one must not be able to alter that.
    IF EXISTS (SELECT FROM pg_roles WHERE NOT rolsuper AND rolname <> current_user AND oid IN (
      SELECT nspowner FROM pg_namespace WHERE nspname = 'cachectl'
      UNION SELECT relowner FROM pg_class WHERE relnamespace = 'cachectl'::regnamespace))
    THEN
      RAISE insufficient_privilege;
    END IF;
    CREATE OR REPLACE FUNCTION cachectl.note_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
    SET lock_timeout = '750ms' SET jit = off AS {inner_quote}
    DECLARE
      lagging record; earlier jsonb; present jsonb; went jsonb; came jsonb; noted text;
    BEGIN
      IF TG_EVENT = 'ddl_command_end' THEN
        {let_go}
      END IF;
      -- A subscriber that is sent the outbox must leave its ids to the publisher.
      IF to_regclass('cachectl.followed') IS NULL OR to_regclass('cachectl.outbox') IS NULL
        OR EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass('cachectl.outbox'))
      THEN
        RETURN;
      END IF;
      earlier := nullif(current_setting('cachectl.fingerprints', true), '');
      SELECT jsonb_object_agg(id, fingerprint) INTO present FROM (
        {fingerprints}) AS taken;
      PERFORM set_config('cachectl.fingerprints', concat(present), true);
      FOR noted IN SELECT key FROM jsonb_each(present)
        WHERE TG_EVENT = 'ddl_command_end' AND value <> earlier -> key
      LOOP
        SELECT jsonb_object_agg(key, old_fact.value) FILTER (WHERE old_fact.value IS NOT NULL),
          jsonb_object_agg(key, new_fact.value) FILTER (WHERE new_fact.value IS NOT NULL)
        INTO went, came
        FROM jsonb_each(earlier -> noted) AS old_fact
          FULL JOIN jsonb_each(present -> noted) AS new_fact USING (key)
        WHERE old_fact.value IS DISTINCT FROM new_fact.value;
        LOOP
          INSERT INTO cachectl.outbox (table_id, before, after)
          SELECT '', jsonb_build_object('format', '1', 'table', noted, 'facts', went::text),
            jsonb_build_object('facts', came::text, 'brought_rows',
              bool_or(pg_relation_size((value ->> 1)::oid) > 0)::text)
          FROM jsonb_each(came) WHERE value ->> 0 = 'partition'
          ON CONFLICT DO NOTHING;
          EXIT WHEN FOUND;
        END LOOP;
      END LOOP;
    EXCEPTION WHEN OTHERS THEN  -- the migration goes on
      RAISE WARNING 'cachectl could not note this command: %', SQLERRM;
    END {inner_quote};
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'cachectl_before_ddl') THEN
      CREATE EVENT TRIGGER cachectl_before_ddl ON ddl_command_start
      WHEN TAG IN ({tags})
      EXECUTE FUNCTION cachectl.note_ddl();
    END IF;
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'cachectl_after_ddl') THEN
      CREATE EVENT TRIGGER cachectl_after_ddl ON ddl_command_end
      WHEN TAG IN ({tags})
      EXECUTE FUNCTION cachectl.note_ddl();
    END IF;
    FOR lagging IN SELECT evtname FROM pg_event_trigger
      WHERE evtfoid = to_regproc('cachectl.note_ddl') AND evtenabled <> 'A'
    LOOP
      EXECUTE format('ALTER EVENT TRIGGER %I ENABLE ALWAYS', lagging.evtname);
    END LOOP;
  EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN NULL;
  END;

-- name: no_event_trigger
DROP FUNCTION IF EXISTS cachectl.note_ddl() CASCADE;

-- name: first_look
-- So that a migration before the follower's first start is noticed too.
  UPDATE cachectl.followed SET seen = {seen}::jsonb || jsonb_build_object('history',
    {history},
    'fingerprint', (SELECT fingerprint FROM (
      {fingerprints}) AS taken WHERE id = {id}))
  WHERE id = {id} AND seen IS NULL;

-- name: is_published
EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
      WHERE pubname = 'cachectl' AND prrelid = to_regclass({label}))

-- name: publish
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
    WHERE pubname = 'cachectl' AND prrelid = {label}::regclass
      AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') <> '')
  THEN
    ALTER PUBLICATION cachectl DROP TABLE ONLY {table};
  END IF;
  IF NOT {is_published} THEN
    ALTER PUBLICATION cachectl ADD TABLE ONLY {table};
  END IF;
  -- If Postgres would now refuse the application's writes, this undoes it all.
  FOR part IN SELECT relid FROM pg_partition_tree({label}) WHERE isleaf
    UNION SELECT oid FROM pg_class WHERE oid = {label}::regclass AND relkind = 'r'
  LOOP
    EXECUTE format('EXPLAIN DELETE FROM ONLY %s', part);
    EXECUTE format('EXPLAIN UPDATE ONLY %s SET %I = DEFAULT', part, (
      SELECT min(attname) FROM pg_attribute
      WHERE attrelid = part AND attnum > 0 AND NOT attisdropped));
  END LOOP;
  -- Triggers stay until a slot keeps the WAL.
  IF to_regproc('{function}') IS NOT NULL AND EXISTS (
    SELECT FROM cachectl.state, pg_replication_slots
    WHERE slot_name = {slot} AND wal_status <> 'lost' AND wal_position IS NOT NULL
      AND wal_publication = (SELECT oid::bigint FROM pg_publication WHERE pubname = 'cachectl'))
  THEN
    DROP FUNCTION {function}() CASCADE;
  END IF;
  -- A follower that is not yet reading the WAL must not take its silence for rest.
  INSERT INTO cachectl.outbox (table_id) VALUES ('');

-- name: slot
'cachectl_' || installation || '_' || (
      SELECT oid FROM pg_database WHERE datname = current_database())

-- name: find_colons
-- A sweep takes a key with more colons than its template only for such a value.
  colon_digests := ARRAY(
    {query});

-- name: sweep
INSERT INTO cachectl.sweeps (table_id, template) SELECT {id}, unnest({evict});

-- name: unswept
UPDATE cachectl.followed SET seen = seen || jsonb_build_object('unswept_since',
    to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')) WHERE id = {id};

-- name: filter
INSERT INTO cachectl.filters
  VALUES ({name}, {id}, {columns})
  ON CONFLICT (name) DO UPDATE
    SET table_id = excluded.table_id, columns = excluded.columns;

-- name: skip
IF TG_OP = 'UPDATE' THEN
      DECLARE
        rest record := NEW;
      BEGIN
        {assignments}
        -- Compares bytes, so it runs nobody's operator and covers new columns.
        IF rest *= OLD THEN RETURN NULL; END IF;
      EXCEPTION WHEN OTHERS THEN NULL;  -- an ignored column is gone
      END;
    END IF;

-- name: field
{name},
            CASE WHEN {value} IS NOT NULL THEN concat({value}) END

-- name: only_changed_keys
becomes IS DISTINCT FROM was
      AND

-- name: unpublish_others
FOR part IN SELECT prrelid FROM cachectl.state s, pg_publication p
    JOIN pg_publication_rel r ON r.prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pubname = 'cachectl' AND s.version > 1 AND NOT EXISTS (
      SELECT FROM cachectl.followed t
      WHERE (t.schema, t.name, to_jsonb(t) ->> 'source') = (nspname, relname, 'wal'))
  LOOP
    EXECUTE format('ALTER PUBLICATION cachectl DROP TABLE ONLY %s', part);
  END LOOP;

-- name: uses_wal
to_jsonb(t) @> '{{"source": "wal"}}' OR to_jsonb(t) @> '{{"leaving_wal": true}}'

-- name: uninstall
DO $cachectl$
DECLARE
  part regclass;
  slot record;
BEGIN
  SET LOCAL lock_timeout = '15s';
  PERFORM pg_advisory_xact_lock({lock});
  IF to_regclass('cachectl.followed') IS NULL THEN RETURN; END IF;
  IF to_regclass('cachectl.outbox') IS NOT NULL THEN
    DELETE FROM cachectl.outbox WHERE table_id = {id}
      AND EXISTS (SELECT FROM cachectl.followed WHERE id <> {id});
  END IF;
  -- The table's readers and writers queue behind this, so the wait is short.
  SET LOCAL lock_timeout = {lock_timeout};
  -- This takes the triggers with it.
  DROP FUNCTION IF EXISTS {function}(), {mend}() CASCADE;
  DELETE FROM cachectl.followed WHERE id = {id};
  {unpublish_others}
  IF NOT EXISTS (SELECT FROM cachectl.followed t WHERE {uses_wal}) THEN
    IF EXISTS (SELECT FROM pg_publication p WHERE pubname = 'cachectl' AND NOT puballtables
      AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid))
    THEN
      DROP PUBLICATION cachectl;
    END IF;
    FOR slot IN SELECT slot_name, active_pid FROM cachectl.state, pg_replication_slots
      WHERE slot_name = {slot}
    LOOP
      PERFORM pg_terminate_backend(slot.active_pid, 5000);
      -- One that was still being made has gone with its maker.
      PERFORM pg_drop_replication_slot(slot_name) FROM pg_replication_slots
        WHERE slot_name = slot.slot_name;
      UPDATE cachectl.state SET wal_position = NULL;
    END LOOP;
  END IF;
  IF NOT EXISTS (SELECT FROM cachectl.followed) THEN
    {no_event_trigger}
    DROP TABLE IF EXISTS cachectl.outbox, cachectl.sweeps, cachectl.filters,
      cachectl.followed, cachectl.state;
    BEGIN
      DROP SCHEMA cachectl;
    EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege
      THEN NULL;
    END;
  END IF;
END $cachectl$;
