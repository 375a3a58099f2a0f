-- name: resolve
-- As SQL reads the name or, failing that, letter for letter.
SELECT n.nspname, c.relname
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND (
  c.oid = %(oid)s::oid
  OR c.relname = %(text)s::text AND pg_table_is_visible(c.oid)
  OR n.nspname || '.' || c.relname = %(text)s::text)
ORDER BY c.oid = %(oid)s::oid DESC NULLS LAST
LIMIT 1

-- name: names
SELECT c.oid::regclass::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'cachectl')
LIMIT 5000

-- name: describe
-- Reads only the catalog, so it waits for no lock on the tables.
SELECT json_build_object(
  'database', current_database(), 'schema', n.nspname, 'name', c.relname,
  'label', quote_ident(n.nspname) || '.' || quote_ident(c.relname),
  'kind', c.relkind,
  'readable', has_table_privilege(c.oid, 'SELECT'),
  'primary_key', ARRAY(
    SELECT a.attname
    FROM pg_constraint k, unnest(k.conkey) WITH ORDINALITY AS part (number, place), pg_attribute a
    WHERE k.conrelid = c.oid AND k.contype = 'p' AND a.attrelid = c.oid AND a.attnum = part.number
    ORDER BY part.place),
  'columns', ARRAY(
    SELECT json_build_object(
      'name', a.attname, 'number', a.attnum, 'version', a.xmin::text,
      'deterministic', coalesce(
        (SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true),
      'type', (
        WITH RECURSIVE chain AS (
          SELECT oid, typtype, typbasetype FROM pg_type WHERE oid = a.atttypid
          UNION ALL
          SELECT t.oid, t.typtype, t.typbasetype
          FROM pg_type t JOIN chain ON t.oid = chain.typbasetype)
        SELECT CASE typtype WHEN 'e' THEN 'enum' ELSE format_type(oid, NULL) END
        FROM chain WHERE typtype <> 'd'))
    FROM pg_attribute a
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum),
  'virtual', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v'),
  'generated', ARRAY(
    SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''),
  'publications', (
    SELECT coalesce(json_object_agg(p.pubname, CASE
      WHEN coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
      THEN r.oid::text END), '{}')
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid WHERE prrelid = c.oid),
  'members', ARRAY(
    WITH RECURSIVE tree (oid, depth) AS (
      SELECT c.oid, 0
      UNION ALL
      SELECT i.inhrelid, depth + 1 FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid)
    SELECT (
      SELECT json_build_object(
        'oid', m.oid::bigint, 'name', m.relname, 'kind', m.relkind, 'partition', m.relispartition,
        'file', m.relfilenode::bigint,
        'label', (SELECT quote_ident(nspname) FROM pg_namespace WHERE oid = m.relnamespace)
          || '.' || quote_ident(m.relname),
        'logged', m.relpersistence = 'p', 'identity', m.relreplident,
        'identity_columns', ARRAY(
          SELECT a.attname FROM pg_index x JOIN pg_attribute a
            ON a.attrelid = m.oid AND a.attnum = ANY ((x.indkey::int2[])[0:x.indnkeyatts - 1])
          WHERE x.indrelid = m.oid AND x.indisvalid AND x.indimmediate
            AND CASE m.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END),
        'primary_key_is_usable', EXISTS (
          SELECT FROM pg_index WHERE indrelid = m.oid AND indisprimary AND indimmediate),
        'triggers', ARRAY(
          SELECT json_build_object(
            'name', tgname, 'enabled', tgenabled, 'version', g.oid || '/' || g.xmin)
          FROM pg_trigger g WHERE tgrelid = m.oid AND tgconstraint = 0 ORDER BY tgname))
      FROM pg_class m WHERE m.oid = tree.oid)
    FROM tree ORDER BY depth, tree.oid)
)::text
FROM unnest(%s::text[], %s::text[]) AS wanted (schema, name)
JOIN pg_namespace n ON n.nspname = wanted.schema
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name
