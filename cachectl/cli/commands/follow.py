from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Group
from cachectl.cli.options import F
from cachectl.cli.postgres_options import both_servers, dsn_of
from cachectl.errors import CachectlError, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.follow.install import InstallPlan
    from cachectl.follow.live_keys import LiveKeys
    from cachectl.follow.state import Installation, KeptFilter, SourceName
    from cachectl.protocol.filters.layout import Filter

_INSTALL = "cachectl follow install --table users --bloom users --evict 'user:{id}'"


def _script_options(function: F) -> F:
    return options.combined(
        click.option(
            "--sql", "only_sql", is_flag=True, help="Only print the SQL, for a migration."
        ),
        click.option(
            "--lock-timeout",
            type=options.DURATION.at_most("10m"),
            # Under deadlock_timeout, so that a deadlock's victim is never the application.
            default="750ms",
            show_default=True,
            help="Longest wait for the table's lock, during which its writers queue.",
        ),
        options.consent_options,
    )(function)


@click.group(
    "follow",
    cls=Group,
    short_help="Evict keys and keep filters current as Postgres rows change.",
    examples=[("Follow a table", _INSTALL), ("Run the service", "cachectl follow run")],
)
def command() -> None:
    """Evict keys and keep Bloom filters current as rows change, whoever writes them.

    Changes come from an outbox table, which triggers fill, or from Postgres's write-ahead log
    (WAL). The follower applies them to Redis.
    """


@command.command(
    short_help="Start following a table.",
    examples=[
        ("See the SQL, then decide", _INSTALL),
        (
            "Keep a filter of another column",
            "cachectl follow install --table users --bloom e=email",
        ),
        (
            "With no triggers",
            "cachectl follow install --table users --evict 'user:{id}' --source wal",
        ),
        ("Evict what was cached before", "cachectl follow install --table users --sweep"),
        ("Write a migration", "cachectl follow install --table users --evict 'user:{id}' --sql"),
    ],
)
@click.option("--table", required=True, help="The table, as SQL names it.")
@click.option(
    "--bloom",
    "blooms",
    metavar="NAME[=COLUMN,...]",
    multiple=True,
    help="Keep this filter current. Default columns: those the filter was built from, or the "
    "primary key.",
)
@click.option(
    "--evict",
    metavar="TEMPLATE",
    multiple=True,
    help="Evict this key, such as 'user:{id}', for a row's old and new values. It may hold a *.",
)
@click.option(
    "--evict-tag",
    "tags",
    metavar="TAG",
    multiple=True,
    help="Evict the library's entries with this tag, such as 'products' or 'shop:{shop_id}'.",
)
@click.option(
    "--ignore-column",
    "ignored",
    metavar="COLUMN",
    multiple=True,
    help="Evict nothing for an UPDATE that changes only the columns named with this option.",
)
@click.option(
    "--source",
    type=options.choice("outbox", "wal"),
    help="Triggers and an outbox, or logical replication.  [default: the table's, or outbox]",
)
@click.option(
    "--allow-unlimited-wal",
    is_flag=True,
    help="Make a replication slot even if max_slot_wal_keep_size is unlimited.",
)
@click.option(
    "--sweep", is_flag=True, help="Also evict all of the table's keys that are cached now."
)
@click.option(
    "--no-event-trigger",
    is_flag=True,
    help="Do without the event trigger that notes each DDL command, and drop it if it is there.",
)
@click.option(
    "--replace",
    is_flag=True,
    help="Replace the table's earlier follow options, instead of adding to them.",
)
@_script_options
@both_servers
def install(
    table: str,
    blooms: tuple[str, ...],
    evict: tuple[str, ...],
    tags: tuple[str, ...],
    ignored: tuple[str, ...],
    source: "SourceName | None",
    allow_unlimited_wal: bool,
    sweep: bool,
    no_event_trigger: bool,
    replace: bool,
    only_sql: bool,
    lock_timeout: float,
) -> Exit:
    """Start recording a table's changes, and say what to do with them.

    It shows its SQL and asks. Running it again adds to what is followed and repairs it, or moves
    the table to another source.
    """
    from cachectl.cli.invocation import Invocation
    from cachectl.follow import document, state
    from cachectl.follow.install import InstallRequest, make_plan
    from cachectl.follow.scripts import install_script
    from cachectl.follow.wal import setup
    from cachectl.servers import postgres

    run = Invocation()
    dsn = dsn_of(run)
    request = InstallRequest(
        table, blooms, evict, replace, tags, ignored, source, not no_event_trigger, sweep
    )
    with postgres.connect(dsn) as db:
        plan = make_plan(db, request, lambda name: _built(run, name))
        if from_wal := plan.after.source == "wal":
            setup.require_ready(db, None if only_sql else dsn, plan, allow_unlimited_wal)
        live, warnings = ({}, []) if only_sql else _live_keys(run, plan)
        plan, paste = plan.knowing(live), run.pasteable.cachectl
        script = install_script(plan, lock_timeout)
        data = document.followed_data(plan.after) | document.older_keys_data(plan, paste)
        data |= {"sql": script, "warnings": warnings}
        shown = document.install_plan(plan, _to_review(run, script), lock_timeout, warnings)
        if only_sql:
            run.emit(data, lambda: shown, text=lambda: script + "\n")
        elif run.consent("Run this SQL?", data, shown):
            if from_wal:
                setup.install(db, dsn, plan, script)
            else:
                db.execute(script)
            found, names = state.read(db), {each.name for each in plan.after.filters}
            ended = [f for f in plan.before.filters if f.name not in names] if plan.before else []
            if ended and (why := _release(run, found, ended, last=False)):
                click.echo(
                    "Redis was not told that a filter is no longer followed, so the filter stays "
                    f"trusted until its lease runs out: {why}",
                    err=True,
                )
            data["event_trigger"] = watched = state.has_event_trigger(db)
            run.emit(data, lambda: document.installed(plan, found.led, watched, paste))
    return Exit.DONE


def _to_review(run: "Invocation", script: str) -> str | None:
    return None if run.options.yes and not run.options.dry_run else script


def _live_keys(run: "Invocation", plan: "InstallPlan") -> tuple[dict[str, "LiveKeys"], list[str]]:
    """And the warnings."""
    from cachectl.follow.live_keys import survey

    if not plan.after.evict:
        return {}, []
    try:
        with run.connect() as deployment:
            live = survey(deployment, plan.after.evict, plan.table)
    except CachectlError as error:
        return {}, [f"the templates were not checked against live keys: {error}"]
    return live, [each.warning for each in live.values() if each.warning]


def _built(run: "Invocation", name: str) -> "Filter | None":
    """A migration may be written where there is no Redis."""
    from cachectl.bloom.store import FilterStore
    from cachectl.protocol.faults import ConnectionFault
    from cachectl.protocol.filters.layout import Filter, FilterKeys
    from cachectl.text import printable

    try:
        with run.connect() as deployment:
            live = FilterStore(deployment, FilterKeys(name)).read().live
    except ConnectionFault as error:
        click.echo(
            printable(
                f"The filter '{name}' will use the primary key, because its current columns could "
                f"not be read: {error}."
            ),
            err=True,
        )
        return None
    return live if isinstance(live, Filter) else None


def _release(
    run: "Invocation", found: "Installation", filters: Sequence["KeptFilter"], last: bool
) -> str | None:
    """Why Redis could not be told. That must not stop anyone from removing triggers."""
    from cachectl.follow.install import release

    try:
        with run.connect() as deployment:
            release(deployment, found, filters, last)
    except CachectlError as error:
        return str(error)
    return None


@command.command(
    "run",
    short_help="Apply changes to Redis, until stopped.",
    examples=[
        ("With DATABASE_URL and REDIS_URL set", "cachectl follow run"),
        ("Serve Prometheus metrics", "cachectl follow run --metrics 0.0.0.0:9188"),
    ],
)
@click.option(
    "--poll",
    type=options.DURATION.at_most("500ms"),
    default="20ms",
    show_default=True,
    help="How often to look at an empty outbox.",
)
@click.option(
    "--lease",
    type=options.DURATION.at_most("10m"),
    default="5s",
    show_default=True,
    help="How long Bloom filters stay trusted after the follower was last caught up.",
)
@click.option(
    "--sweep-rate",
    type=options.COUNT,
    default="2000",
    show_default=True,
    help="Most keys to evict a second, when evicting all of a table's keys.",
)
@click.option("--metrics", type=options.LISTEN, help="Serve metrics here; the host is 127.0.0.1.")
@click.option("--allow-eviction", is_flag=True, help="Build filters even if Redis must evict keys.")
@options.give_up_option
@options.max_load_option
@options.shared("-y", "--yes", is_flag=True, hidden=True)
@both_servers
def run_service(
    poll: float,
    lease: float,
    sweep_rate: int,
    metrics: tuple[str, int] | None,
    allow_eviction: bool,
) -> Exit:
    """Apply changes to Redis until SIGTERM, reconnecting to either server as needed.

    It builds filters that are missing, overfull or invalid. A second follower stands by. It exits
    3 when it can no longer log in or make progress, for its supervisor to start it again.
    """
    import signal

    from cachectl.cli.invocation import Invocation
    from cachectl.follow.applier import FollowOptions
    from cachectl.follow.service import Service, run_in_foreground
    from cachectl.report.exporter import serve_metrics

    run = Invocation()
    if lease < 2 * poll:
        raise UsageError("--lease must be at least twice --poll")
    chosen = FollowOptions(poll, lease, run.options.max_load, allow_eviction, sweep_rate)
    service = Service(dsn_of(run), run.connect, chosen, run.options.give_up_after)
    if metrics:
        serve_metrics(service.metrics.registry, *metrics)
    return Exit.INTERRUPTED if run_in_foreground(service) == signal.SIGINT else Exit.DONE


@command.command(
    short_help="Show the backlog, the lag, leases and what is broken.",
    examples=[
        ("As a health check", "cachectl follow status"),
        ("For one table, as JSON", "cachectl follow status --table users --format json"),
    ],
)
@click.option("--table", "tables", multiple=True, help="Only this table, which must be followed.")
@both_servers
def status(tables: tuple[str, ...]) -> Exit:
    """Show the backlog, the lag, leases, triggers and the slot. Exits 1 if unhealthy."""
    from cachectl.cli.invocation import Invocation
    from cachectl.follow import document
    from cachectl.follow.status import read_status
    from cachectl.servers import postgres

    run = Invocation()
    with postgres.connect(dsn_of(run)) as db, run.connect() as deployment:
        found = read_status(db, deployment, tables)
    run.emit(document.status_data(found), lambda: document.status_document(found))
    return Exit.DONE if found.healthy else Exit.GATE_FAILED


@command.command(
    short_help="Stop following a table.",
    examples=[("See the SQL, then decide", "cachectl follow uninstall --table users")],
)
@click.option("--table", required=True, help="The table, even if it has been dropped.")
@_script_options
@both_servers
def uninstall(table: str, only_sql: bool, lock_timeout: float) -> Exit:
    """Stop following a table. Removing the last table also drops the schema and the slot."""
    from cachectl.cli.invocation import Invocation
    from cachectl.follow import document, state
    from cachectl.follow.install import find_followed, require_table
    from cachectl.follow.scripts import uninstall_script
    from cachectl.report.model import Document, Paragraph
    from cachectl.servers import postgres

    run = Invocation()
    with postgres.connect(dsn_of(run)) as db:
        found = state.find(db)
        followed = find_followed(db, found, table)
        if not (found and followed):
            require_table(db, found, table)
            if only_sql:
                raise UsageError(f"{table} is not followed, so there is no SQL to print")
            nothing = Document("", [Paragraph(f"{table} is not followed. Nothing was changed.")])
            run.emit({"table": table, "removed": False}, lambda: nothing)
            return Exit.DONE
        script, last = uninstall_script(followed, lock_timeout), len(found.tables) == 1
        data = document.followed_data(followed) | {"sql": script, "removed": False}
        shown = document.uninstall_plan(followed, _to_review(run, script), last, lock_timeout)
        if only_sql:
            run.emit(data, lambda: shown, text=lambda: script + "\n")
        elif run.consent("Run this SQL?", data, shown):
            db.execute(script)
            why = _release(run, found, followed.filters, last)
            drops = [run.pasteable.cachectl("bloom", "drop", f.name) for f in followed.filters]
            data |= {"removed": True, "redis_problem": why}
            run.emit(data, lambda: document.uninstalled(followed, why, drops))
    return Exit.DONE
