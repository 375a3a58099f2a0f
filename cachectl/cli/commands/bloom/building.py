"""The bloom commands that hold a whole filter in memory: build, load and verify."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from cachectl.bloom import build as building
from cachectl.bloom import document, pybloom_file, source
from cachectl.bloom import verify as verifying
from cachectl.bloom.bitmap import PROBES
from cachectl.bloom.draft import Publishing, put_bitmap, shortfall
from cachectl.bloom.health import health_of
from cachectl.bloom.sizing import require_one_string, shape_for
from cachectl.bloom.source import Source
from cachectl.bloom.store import FilterStore
from cachectl.cli.invocation import Invocation
from cachectl.cli.postgres_options import dsn_of
from cachectl.errors import CannotFinish, Exit, UsageError
from cachectl.follow.handover import await_takeover, handover, keeper_of, visible_setup
from cachectl.keynames.ids import KIND_NAMES
from cachectl.protocol.filters.layout import Filter, FilterKeys
from cachectl.report.model import Block, Document, Paragraph
from cachectl.report.progress import ProgressLine
from cachectl.servers import postgres


@dataclass(frozen=True)
class Rows:
    """The options that name a filter's rows."""

    table: str | None
    columns: Sequence[str]
    where: str | None
    query: str | None

    def check(self) -> None:
        if (self.table is None) == (self.query is None):
            raise UsageError("give either --table or --query", "As in: --table users")
        if self.query is not None and self.where is not None:
            raise UsageError("--where goes with --table", "Put the condition in the query.")
        for option, text in (("table", self.table), ("where", self.where), ("query", self.query)):
            if text is not None and not text.strip(" \t\r\n;"):
                raise UsageError(f"--{option} is empty")

    def resolve(self, db: postgres.Connection) -> Source:
        if self.query is not None:
            return source.from_query(db, self.query, self.columns)
        return source.from_table(db, self.table or "", self.columns, self.where or "")


def build(
    asked: Rows,
    name: str | None,
    error_rate: float,
    capacity: int | None,
    counting: bool,
    pybloom: str | None,
    allow_eviction: bool,
) -> None:
    run = Invocation()
    asked.check()
    if counting and (pybloom is not None or asked.query or asked.where):
        raise UsageError(
            "--counting needs a whole table, and a filter in Redis",
            "Only 'cachectl follow run' removes deleted rows from a counting filter. Leave out "
            "--pybloom, --query and --where.",
        )
    if pybloom is not None:
        return _build_file(run, asked, Path(pybloom), name, error_rate, capacity)
    if name is None and asked.query is not None:
        raise UsageError("a filter from --query needs a --name")
    shape_of = partial(shape_for, counting=counting)
    if capacity:
        require_one_string(shape_of(capacity, error_rate))
    with postgres.connect(dsn_of(run)) as db:
        rows = asked.resolve(db)
        keys = _keys(name, rows.table.name if rows.table else "")
        found = visible_setup(db)
        if keeper_of(found, keys.name, rows) and counting and found and found.version == 1:
            raise UsageError(
                "the triggers of this table are too old to record what a counting filter needs",
                "Run 'cachectl follow install' for it again.",
            )
        with run.connect() as deployment:
            store = FilterStore(deployment, keys)
            deployment.require_writable()
            planned = building.plan(db, rows, error_rate, capacity, shape_of)
            store.reconnect()
            if not _agreed(run, store, planned, allow_eviction):
                return None
            with ProgressLine("Reading", "rows") as progress:
                how = _publishing(run, allow_eviction, progress)
                how = replace(how, handover=partial(handover, db, keys.name, rows))
                built = building.build(store, db, rows, planned, how, progress)
            if counting:
                await_takeover(store)
            _report(run, store, built, f"Built the filter {keys.name} from {rows.origin}")
    return None


def _keys(name: str | None, default: str) -> FilterKeys:
    try:
        return FilterKeys(default if name is None else name)
    except UsageError as error:
        raise UsageError(str(error), f"{error.hint} Choose one with --name.".strip()) from None


def _publishing(run: Invocation, allow_eviction: bool, progress: ProgressLine) -> Publishing:
    say_once = cache(lambda: progress.notice("Waiting for another build of this filter to end."))
    return Publishing(run.options.max_load, allow_eviction, waiting=say_once)


def _agreed(run: Invocation, store: FilterStore, planned: Filter, allow_eviction: bool) -> bool:
    """A build needs no consent unless something of the user's would be lost."""
    require_one_string(planned.shape)
    losses, old = [], store.read().live
    if problem := shortfall(store.node, planned):
        if not (allow_eviction and problem.evicts):
            raise problem
        losses.append(f"Redis will evict other keys to make room: {problem}.")
    if old == "unknown-version":
        losses.append("This replaces a filter in a newer format.")
    elif isinstance(old, Filter) and not old.origin.same_rows(planned.origin):
        database = f" in the database {old.origin.database}" if old.origin.database else ""
        losses.append(
            f"This replaces a filter that was built from {old.origin}{database}, and that filter's "
            "readers would be told that their keys are absent. To keep both filters, choose "
            "another --name."
        )
    title = f"Plan to build the filter {store.keys.name} from {planned.origin}"
    return _consent(run, title, {"name": store.keys.name}, planned, losses)


def _consent(
    run: Invocation, title: str, data: document.Data, planned: Filter, losses: Sequence[str]
) -> bool:
    if not losses and not run.options.dry_run:
        return True
    plan = document.planned_document(title, planned, losses)
    return run.consent("Go ahead?", data | document.filter_data(planned), plan)


def _report(
    run: Invocation, store: FilterStore, built: building.Built, title: str, *notes: Block
) -> None:
    health = health_of(store)
    paste = run.pasteable.cachectl
    data = document.health_data(health) | document.filter_data(built.filter)
    run.emit(
        data | {"measured_error_rate": built.measured_error_rate},
        lambda: document.built_document(
            title,
            built.filter,
            built.measured_error_rate,
            PROBES,
            [*notes, *document.keeper_blocks(health, paste)],
        ),
    )


def _build_file(
    run: Invocation,
    asked: Rows,
    path: Path,
    name: str | None,
    error_rate: float,
    capacity: int | None,
) -> None:
    if not os.access(path.parent, os.W_OK) or (path.exists() and not path.is_file()):
        raise UsageError(f"--pybloom: cannot write a file at {path}")
    with postgres.connect(dsn_of(run)) as db:
        rows = asked.resolve(db)
        pybloom_file.require_plain_keys(rows.kinds)
        planned = building.plan(db, rows, error_rate, capacity, pybloom_file.shape_for)
        require_one_string(planned.shape)
        other = pybloom_file.holds_other_data(path)
        losses = [f"It overwrites {path}, which is not a filter."] if other else []
        about: document.Data = {"name": name or path.stem, "pybloom": str(path)}
        if not _consent(run, f"Plan to write {path} from {rows.origin}", about, planned, losses):
            return
        with ProgressLine("Reading", "rows") as progress:
            bitmap, count = building.fill(db, rows, planned, progress)
    built, measured = replace(planned, rows=count), bitmap.measure_error_rate()
    pybloom_file.write(path, built, bitmap)
    note = Paragraph("Nothing keeps a file current: rows added from now on look absent.", "warning")
    title = f"Wrote {path} from {rows.origin}"
    run.emit(
        about | document.filter_data(built) | {"measured_error_rate": measured},
        lambda: document.built_document(title, built, measured, PROBES, [note]),
    )


def load(file: str, name: str | None, key_type: str, allow_eviction: bool) -> None:
    run, path = Invocation(), Path(file)
    keys = _keys(name, path.stem)
    kind = next(letter for letter, word in KIND_NAMES.items() if word == key_type)
    planned, bitmap = pybloom_file.read(path, kind)
    with run.connect() as deployment:
        deployment.require_writable()
        store = FilterStore(deployment, keys)
        if not _agreed(run, store, planned, allow_eviction):
            return
        with ProgressLine("Loading") as progress:
            put_bitmap(store, planned, bitmap, _publishing(run, allow_eviction, progress))
        text = "This assumes pybloom-live 4, whose hashes for such a small filter differ from 3's."
        notes = [Paragraph(text)] if pybloom_file.depends_on_version(planned.shape) else []
        built = building.Built(planned, bitmap.measure_error_rate())
        _report(run, store, built, f"Loaded the filter {keys.name} from {path}", *notes)


def verify(name: str, asked: Rows) -> Exit:
    run, keys = Invocation(), FilterKeys(name)
    with run.connect() as deployment:
        store = FilterStore(deployment, keys)
        live = store.require()
        with postgres.connect(dsn_of(run)) as db:
            if asked == Rows(None, (), None, None):
                rows = verifying.recorded_source(db, live)
            else:
                if asked.query is None:
                    table = asked.table or live.origin.table or None
                    asked = replace(
                        asked, table=table, columns=asked.columns or live.origin.columns
                    )
                asked.check()
                rows = asked.resolve(db)
            with ProgressLine("Verifying", "rows") as progress:
                verdict = verifying.verify(store, live, db, rows, run.options.max_load, progress)
        health = health_of(store)
    count, origin = f"{verdict.rows:,}", rows.origin
    outcome = Paragraph(f"All {count} rows of {origin} are in the filter {name}.", "good")
    if not verdict.rows:
        outcome = Paragraph(f"Nothing was verified: {origin} has no rows.", "warning")
    if verdict.missing:
        examples = f", such as {', '.join(verdict.examples)}" if verdict.examples else ""
        text = f"The filter {name} lacks {verdict.missing:,} of the {count} rows of {origin}"
        outcome = Paragraph(f"{text}{examples}. Build it again.", "critical")
    blocks = [outcome, *document.keeper_blocks(health, run.pasteable.cachectl)]
    data = {"name": name, "rows": verdict.rows, "missing": verdict.missing}
    run.emit(data | {"kept_current_by": health.keeper}, lambda: Document("", blocks))
    if live.entries and not verdict.rows:
        raise CannotFinish(
            f"nothing was verified: the filter has {live.entries:,} entries, but no row was found",
            "Is this the database that it was built from?",
        )
    return Exit.GATE_FAILED if verdict.missing else Exit.DONE
