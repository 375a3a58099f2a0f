-- name: fingerprints
SELECT t.id, (
  -- Only the catalog is read, so this waits for no lock on a table.
  WITH RECURSIVE root AS (
    SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = t.schema::name AND c.relname = t.name::name
  ), members (oid, link) AS (
    SELECT oid, '' FROM root
    UNION ALL
    SELECT inhrelid, inhparent || '/' || i.xmin FROM members, pg_inherits i
    WHERE inhparent = members.oid
  ), columns AS (
    SELECT a.*, a.xmin AS version, a.ctid AS place, (
      SELECT oid FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) AS expression
    FROM pg_attribute a WHERE attrelid = (SELECT oid FROM root) AND attnum > 0
  ), types (oid) AS (
    SELECT atttypid FROM columns WHERE atttypid >= 16384  -- those below are built in
    UNION
    SELECT inside FROM types JOIN pg_type y USING (oid), unnest(ARRAY[typbasetype, typelem]
      || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
      || ARRAY(SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid))) AS inside
    WHERE inside >= 16384
  ), facts (kind, id, owner, name, reads, settings, version) AS (
    -- Its row type is renamed with it, and is touched by little else.
    SELECT 'table', 0::bigint, r.oid, ''::text, r.oid::text, relowner::text, y.xmin::text
    FROM root r JOIN pg_type y ON y.oid = reltype
    UNION ALL
    SELECT 'partition', oid::bigint, oid, '', link, '', '' FROM members WHERE link <> ''
    UNION ALL
    SELECT 'file', oid::bigint, oid, '', relfilenode::text, CASE WHEN link <> '' THEN 'partition' END, ''
    FROM members JOIN pg_class USING (oid)
    UNION ALL
    SELECT CASE WHEN attisdropped THEN 'dropped' ELSE 'column' END, attnum, attrelid, attname,
      concat_ws(' ', attname,
        CASE WHEN atttypid <> 'varchar'::regtype THEN atttypid ELSE 'text'::regtype::oid END,
        CASE WHEN attgenerated = 'v' THEN expression END),
      concat_ws(' ', atttypid, atttypmod, attcollation, attnotnull, expression, attidentity,
        attgenerated, attstattarget, attstorage, attcompression, attoptions, attacl, atthasmissing),
      {column_version}
    FROM columns
    UNION ALL
    SELECT 'label', e.oid::bigint, enumtypid, typname, enumlabel, enumsortorder::text, e.xmin::text
    FROM types JOIN pg_type USING (oid) JOIN pg_enum e ON enumtypid = types.oid
    UNION ALL
    SELECT 'type', oid::bigint, typrelid, typname, fields.reads, '', fields.version
    FROM types JOIN pg_type USING (oid), LATERAL (
      SELECT string_agg(attname || ' ' || atttypid, ' ' ORDER BY attnum) AS reads,
        string_agg(xmin::text, ' ' ORDER BY attnum) AS version
      FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0) AS fields
    WHERE typrelid <> 0
    UNION ALL
    SELECT 'policies', 0, oid, '', CASE WHEN relrowsecurity THEN concat(relforcerowsecurity, ARRAY(
      SELECT oid || '/' || xmin FROM pg_policy WHERE polrelid = root.oid ORDER BY oid)) END, '', ''
    FROM root
    UNION ALL
    SELECT 'trigger', g.oid::bigint, tgrelid, '', concat(tgenabled, g.xmin), '', ''
    FROM members JOIN pg_trigger g ON tgrelid = members.oid
    WHERE t.source = 'outbox' AND starts_with(tgname, 'cachectl_' || t.id)
    UNION ALL
    SELECT 'outbox', 0, oid, '', relfilenode::text, '', '' FROM pg_class
    WHERE t.source = 'outbox' AND oid = to_regclass('cachectl.outbox')
    UNION ALL
    SELECT 'publication', r.oid::bigint, prrelid, '', p.xmin::text, '', ''
    FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
    WHERE t.source = 'wal' AND pubname = 'cachectl' AND prrelid = (SELECT oid FROM root)
    UNION ALL
    SELECT 'watcher', 0, 0::oid, '', concat(string_agg(oid || '/' || xmin, ' ' ORDER BY oid), ' ',
      (SELECT relfilenode FROM pg_class WHERE oid = to_regclass('cachectl.outbox'))), '', ''
    FROM pg_event_trigger
    WHERE evtname IN ('cachectl_before_ddl', 'cachectl_after_ddl') AND evtenabled = 'A'
    HAVING count(*) = 2 AND to_regclass('cachectl.outbox') IS NOT NULL
  )
  SELECT coalesce(jsonb_object_agg(kind || ' ' || id, jsonb_build_array(
    kind, id, owner::bigint, name, concat(reads), concat(settings), version)), jsonb_build_object())
  FROM facts
) AS fingerprint FROM cachectl.followed t

-- name: versions
-- Far cheaper than a fingerprint, and moves whenever one does. Any DDL writes a new version of
-- some row of the catalog, even DDL that undoes other DDL.
SELECT concat(pg_postmaster_start_time(),
  ARRAY(SELECT xmin FROM pg_class WHERE oid = ANY ({tables})),
  ARRAY(SELECT xmin FROM pg_namespace WHERE nspname = ANY ({schemas})),
  ARRAY(SELECT xmin FROM pg_inherits WHERE inhparent = ANY ({parents})),
  ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = ANY ({with_columns}) AND attnum > 0),
  {others})

-- name: trigger_versions
ARRAY(SELECT xmin FROM pg_trigger WHERE tgrelid = ANY ({tables})),
  ARRAY(SELECT has_table_privilege(proowner, to_regclass('cachectl.outbox'), 'INSERT')
    FROM pg_proc WHERE proname = ANY ({functions}))

-- name: publication_versions
ARRAY(SELECT xmin FROM pg_publication WHERE pubname = 'cachectl'),
  ARRAY(SELECT xmin FROM pg_publication_rel WHERE prrelid = ANY ({with_columns}))

-- name: label_versions
ARRAY(SELECT xmin FROM pg_enum WHERE enumtypid = ANY ({enums}))

-- name: policy_versions
ARRAY(SELECT xmin FROM pg_policy WHERE polrelid = ANY ({with_columns}))

-- name: history
-- Statistics outlast a clean restart, but no crash, restore or failover. The timeline also tells
-- a standby that was copied from a stopped primary. Aurora refuses functions of the WAL.
concat(extract(epoch FROM (pg_stat_get_archiver()).stats_reset), '/',
  CASE WHEN to_regproc('aurora_version') IS NULL
  THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END)

-- name: any_rows
SELECT bool_or(pg_relation_size(oid) > 0) FROM unnest(%s::oid[]) AS oid
