CREATE TABLE products (
    id bigint PRIMARY KEY, name text, price numeric(10, 2), stock int, active boolean, note text,
    settings jsonb, released date, code uuid, updated_at timestamptz
);
INSERT INTO products VALUES
    (1, 'Crème brûlée torch', 19.90, 300, true, NULL, '{"sizes": [1, 2], "gift": {"wrap": true}}',
     '2026-03-02', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '2026-03-01 12:00:00.123456Z'),
    (2, 'Whisk', 4.05, -70000, false, repeat('balloon ', 150), '{}',
     '1999-12-31', 'b1ffcd88-8d1a-4ef8-bb6d-6bb9bd380a22', '2026-07-01 23:59:59Z');
