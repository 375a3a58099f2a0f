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
