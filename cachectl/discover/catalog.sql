-- name: tables
-- Reads only the catalog, so it waits for no lock on the tables.
WITH RECURSIVE base (oid, base) AS (
  SELECT oid, oid FROM pg_type WHERE typtype <> 'd'
  UNION ALL
  SELECT t.oid, base.base FROM pg_type t JOIN base ON t.typbasetype = base.oid
), columns AS (
  SELECT a.attrelid, json_agg(json_build_object(
    'name', a.attname, 'quoted', quote_ident(a.attname), 'number', a.attnum,
    'type', CASE
      WHEN t.typtype = 'e' THEN 'enum' WHEN t.typcategory = 'A' THEN 'array'
      ELSE format_type(t.oid, NULL) END,
    'cast', format_type(t.oid, -1),
    'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid),
    'deterministic', coalesce(o.collisdeterministic, true)) ORDER BY a.attnum) AS list
  FROM pg_attribute a
  JOIN pg_class c ON c.oid = a.attrelid AND c.relkind IN ('r', 'p') AND NOT c.relispartition
  JOIN base ON base.oid = a.atttypid
  JOIN pg_type t ON t.oid = base.base
  LEFT JOIN pg_collation o ON o.oid = a.attcollation
  WHERE a.attnum > 0 AND NOT a.attisdropped AND has_column_privilege(c.oid, a.attnum, 'SELECT')
  GROUP BY a.attrelid
)
SELECT json_build_object(
  'key', ARRAY[n.nspname, c.relname],
  'label', c.oid::regclass::text,
  'qualified', quote_ident(n.nspname) || '.' || quote_ident(c.relname),
  'readable', has_table_privilege(c.oid, 'SELECT'),
  'problem', CASE
    WHEN columns.list IS NULL OR NOT has_schema_privilege(n.oid, 'USAGE')
      THEN 'this role may not read it'
    WHEN row_security_active(c.oid) THEN 'row security would hide rows from this role'
    WHEN c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhparent, inhrelid))
      THEN 'no one index covers a table and those that inherit from it' END,
  'columns', coalesce(columns.list, '[]'),
  'indexes', ARRAY(
    SELECT json_build_object(
      'primary', x.indisprimary,
      'numbers', (x.indkey::int2[])[0:x.indnkeyatts - 1],
      'has_expressions', x.indexprs IS NOT NULL,
      'has_condition', x.indpred IS NOT NULL,
      'oid', x.indexrelid::bigint)
    FROM pg_index x
    WHERE x.indrelid = c.oid AND x.indisunique AND x.indisvalid
      -- A comparison in the column's own collation could not use such an index.
      AND NOT EXISTS (
        SELECT FROM generate_series(0, x.indnkeyatts - 1) AS place
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = x.indkey[place]
        WHERE a.attcollation <> x.indcollation[place])
    ORDER BY x.indisprimary DESC, x.indnkeyatts, x.indexrelid)
)::text
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN columns ON columns.attrelid = c.oid
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'cachectl')
ORDER BY n.nspname, c.relname

-- name: definitions
-- These functions wait for a lock on the table, so they are asked apart from the rest.
SELECT indexrelid::bigint, pg_get_expr(indpred, indrelid),
  ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) AS n)
FROM pg_index WHERE indexrelid = ANY (%s::oid[])
