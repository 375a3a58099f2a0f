-- name: pages
SELECT pg_relation_size({table}::regclass) / current_setting('block_size')::bigint

-- name: sample
SELECT count(*) FROM ONLY {table} TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0)

-- name: page_range
SELECT {joined} FROM ONLY {table} WHERE ctid >= {first}::tid AND ctid < {end}::tid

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
