"""Draws migrations of the table `items`. Each is a list of statements, none of which may fail."""

import itertools
from dataclasses import dataclass

IDS = range(60)
_PARTS = {"part_0": (0, 20), "part_1": (20, 40), "part_2": (40, 60)}
_COLUMNS = "id int NOT NULL, a text, b text, n int, mood mood, moods tone[], spot spot"
_VALUES = "id, 'a' || id, 'b' || id, id, (enum_range(NULL::mood))[1], '{low}', '(1)'"


@dataclass(frozen=True)
class Migration:
    statements: list[str]
    harmless: bool = False  # it is no reason for a sweep


class Migrations:
    """`every_step_seen` is whether an event trigger shows the follower what leaves no trace."""

    def __init__(self, shop, rng, partitioned, every_step_seen):
        self.shop, self.rng, self.numbers = shop, rng, itertools.count()
        self.partitioned, self.every_step_seen = partitioned, every_step_seen
        self.attached = ["part_0", "part_1"] if partitioned else []
        self.labels = {"mood": "calm", "tone": "high"}
        self.extra_columns = []

    def create(self):
        by_range = " PARTITION BY RANGE (id)" if self.partitioned else ""
        return [
            "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE tone AS ENUM ('low', 'high')",
            "CREATE TYPE spot AS (x int)",
            f"CREATE TABLE items ({_COLUMNS}, CONSTRAINT items_key PRIMARY KEY (id)){by_range}",
            *map(self._partition_of, self.attached),
            f"INSERT INTO items SELECT {_VALUES} FROM generate_series(0, 39, 2) id",
            "UPDATE items SET moods = '{low,high}'",
        ]

    def draw(self):
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        while not (drawn := self.rng.choice(kinds + [self.do_write] * 3)()):
            pass
        return drawn

    def _name(self, stem):
        return f"{stem}_{next(self.numbers)}"

    def _id(self, part=None):
        if not self.partitioned:
            return self.rng.choice(IDS)
        return self.rng.randrange(*_PARTS[part or self.rng.choice(self.attached)])

    def _insert(self, table="items", part=None):
        ids = {self._id(part) for _ in range(3)}
        return (
            f"INSERT INTO {table} (id, a, b, n) SELECT id, '{self._name('a')}', 'b', 0 "
            f"FROM unnest(ARRAY{sorted(ids)}) id WHERE id NOT IN (SELECT id FROM {table})"
        )

    def _writes(self, table="items", part=None):
        one, other = self._id(part), self._id(part)
        return [
            self._insert(table, part),
            f"UPDATE {table} SET a = '{self._name('a')}' WHERE id % 3 = {one % 3}",
            f"DELETE FROM {table} WHERE id IN ({one}, {other})",
            f"UPDATE {table} SET id = {one} WHERE id = (SELECT max(id) FROM {table})",
        ]

    def _partition_of(self, part):
        return f"CREATE TABLE {part} PARTITION OF items {self._bounds(part)}"

    def _bounds(self, part):
        return "FOR VALUES FROM ({}) TO ({})".format(*_PARTS[part])

    def _vacant_part(self):
        return next((part for part in _PARTS if self.attached and part not in self.attached), None)

    def _attach_with_rows(self, part):
        return [
            f"CREATE TABLE {part} (LIKE items INCLUDING DEFAULTS INCLUDING CONSTRAINTS)",
            self._insert(part, part),
            f"ALTER TABLE items ATTACH PARTITION {part} {self._bounds(part)}",
        ]

    def _copy(self, name):
        return [
            f"CREATE TABLE {name} (LIKE items INCLUDING DEFAULTS)",
            f"ALTER TABLE {name} ADD CONSTRAINT {name}_key PRIMARY KEY (id)",
            f"INSERT INTO {name} TABLE items",
            *self._writes(name),
        ]

    def do_write(self):
        return Migration(self._writes(), harmless=True)

    def do_write_as_a_replica(self):
        setting = "SET session_replication_role = "
        return Migration([setting + "replica", *self._writes(), setting + "origin"], harmless=True)

    def do_truncate(self):
        return Migration([f"TRUNCATE {self.rng.choice(['items', *self.attached])}", self._insert()])

    def do_add_a_column(self):
        self.extra_columns.append(name := self._name("extra"))
        statements = [f"ADD {name} int DEFAULT 1"]
        if self.every_step_seen:
            statements.append(f"ALTER {name} DROP DEFAULT")
        return Migration([f"ALTER TABLE items {each}" for each in statements], harmless=True)

    def do_drop_a_column(self):
        if self.extra_columns:
            drop = f"ALTER TABLE items DROP {self.extra_columns.pop()}"
            return Migration([drop], harmless=self.every_step_seen)
        return None

    def do_replace_a_column(self):
        add = f"ALTER TABLE items ADD b text DEFAULT '{self._name('b')}'"
        return Migration(["ALTER TABLE items DROP b", add])

    def do_change_what_no_row_shows(self):
        statement = self.rng.choice(
            [
                f"ALTER TABLE items ALTER a SET DEFAULT '{self._name('default')}'",
                f"ALTER TABLE items ALTER n SET STATISTICS {next(self.numbers) + 1}",
                f"ALTER TABLE items ADD CHECK (id > -{next(self.numbers) + 1})",
                f"ALTER TYPE mood ADD VALUE '{self._name('mood')}'",
                "CREATE INDEX ON items (n)",
                "GRANT SELECT ON items TO PUBLIC; GRANT USAGE ON SCHEMA public TO PUBLIC",
                "ANALYZE items",
            ]
        )
        # With neither an event trigger nor a follower, one ALTER of a column can hide another.
        return Migration(
            [statement], harmless=self.every_step_seen or "ALTER " not in statement[6:]
        )

    def do_rewrite_a_column(self):
        return Migration(["ALTER TABLE items ALTER n TYPE int USING n + 1"])

    def do_rewrite_the_ids(self):
        if not self.partitioned:
            return Migration(["ALTER TABLE items ALTER id TYPE int USING 59 - id"])
        return None

    def do_swap_two_columns(self):
        renames = [("a", "spare"), ("b", "a"), ("spare", "b")] * self.rng.choice([1, 2])
        return Migration([f"ALTER TABLE items RENAME {old} TO {new}" for old, new in renames])

    def do_write_while_the_key_has_another_name(self):
        write = self._insert().replace("(id,", "(pk,").replace("SELECT id FROM", "SELECT pk FROM")
        rename = "ALTER TABLE items RENAME {} TO {}"
        return Migration([rename.format("id", "pk"), write, rename.format("pk", "id")])

    def do_rename_an_enum_value(self):
        kind = self.rng.choice(sorted(self.labels))
        old, new = self.labels[kind], self._name("label")
        rename = f"ALTER TYPE {kind} RENAME VALUE '{{}}' TO '{{}}'"
        if self.rng.random() < 0.5:
            return Migration([rename.format(old, new), rename.format(new, old)])
        self.labels[kind] = new
        return Migration([rename.format(old, new)])

    def do_widen_a_composite_type(self):
        return Migration([f"ALTER TYPE spot ADD ATTRIBUTE {self._name('field')} int"])

    def do_write_with_triggers_off(self):
        switch = "ALTER TABLE items {} TRIGGER USER"
        on_parts = [f"ALTER TABLE {part} ENABLE TRIGGER USER" for part in self.attached]
        return Migration(
            [switch.format("DISABLE"), *self._writes(), switch.format("ENABLE"), *on_parts]
        )

    def do_swap_the_primary_key(self):
        (key,) = self.shop.sql(
            "SELECT conname FROM pg_constraint WHERE conrelid = 'items'::regclass AND contype = 'p'"
        )
        # Without an event trigger, nothing can let a published table with no key take updates.
        writable = self.every_step_seen or self.shop.source == "outbox"
        return Migration(
            [
                f"ALTER TABLE items DROP CONSTRAINT {key}",
                *(self._writes() if writable else [self._insert()]),
                f"ALTER TABLE items ADD CONSTRAINT {self._name('key')} PRIMARY KEY (id)",
            ]
        )

    def do_swap_in_a_copy(self):
        if self.partitioned:
            return None
        copy, old = self._name("copy"), self._name("old")
        rename = "ALTER TABLE {} RENAME TO {}"
        swap = [rename.format("items", old), rename.format(copy, "items")]
        after = self.rng.choice(
            [
                [f"DELETE FROM {old}"],
                [f"DROP TABLE {old}"],
                [rename.format("items", copy), rename.format(old, "items")],
            ]
        )
        return Migration([*self._copy(copy), *swap, *self._writes(), *after])

    def do_add_a_partition(self):
        if part := self._vacant_part():
            self.attached.append(part)
            if self.rng.random() < 0.5:
                return Migration(self._attach_with_rows(part))
            statements = [self._partition_of(part), self._insert(part=part)]
            return Migration(statements, harmless=self.every_step_seen)
        return None

    def do_remove_a_partition(self):
        if len(self.attached) < 2:
            return None
        self.attached.remove(part := self.rng.choice(self.attached))
        detach = [f"ALTER TABLE items DETACH PARTITION {part}"] if self.rng.random() < 0.5 else []
        return Migration([*detach, f"DROP TABLE {part}"])

    def do_change_a_detached_partition(self):
        if not self.attached:
            return None
        part = self.rng.choice(self.attached)
        return Migration(
            [
                f"ALTER TABLE items DETACH PARTITION {part}",
                *self._writes(part, part),
                f"ALTER TABLE items ATTACH PARTITION {part} {self._bounds(part)}",
            ]
        )

    def do_have_a_partition_for_a_while(self):
        if not (part := self._vacant_part()):
            return None
        if self.every_step_seen and self.rng.random() < 0.5:
            return Migration([*self._attach_with_rows(part), f"DROP TABLE {part}"])
        return Migration([self._partition_of(part), self._insert(part=part), f"DROP TABLE {part}"])
