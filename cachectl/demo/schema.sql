CREATE TABLE users (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL
);

INSERT INTO users (name) SELECT 'user ' || n FROM generate_series(1, 5000) AS n;
