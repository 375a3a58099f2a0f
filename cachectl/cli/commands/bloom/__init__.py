import click

from cachectl.cli import options
from cachectl.cli.command import Group
from cachectl.cli.options import F
from cachectl.cli.postgres_options import both_servers
from cachectl.errors import Exit


def _error_rate(text: str) -> float:
    from cachectl.bloom.sizing import parse_error_rate

    return parse_error_rate(text)


def _error_rate_option(function: F) -> F:
    return click.option(
        "--error-rate",
        type=options.Quantity("rate", _error_rate),
        default="0.01",
        show_default=True,
        help="Share of absent ids that a full filter may answer 'maybe' for, as in 0.001 or 0.1%.",
    )(function)


def _rows_options(function: F) -> F:
    return options.combined(
        click.option("--table", help="The table or view, as SQL names it."),
        click.option(
            "--column",
            "columns",
            multiple=True,
            help="The key; repeat it for a composite one.  [default: the primary key]",
        ),
        click.option(
            "--where", metavar="SQL", help="Only the table's rows that meet this SQL condition."
        ),
        click.option("--query", metavar="SQL", help="A SELECT of the keys, in place of --table."),
    )(function)


def _upload_options(function: F) -> F:
    return options.combined(
        click.option("--allow-eviction", is_flag=True, help="Go on even if Redis must evict keys."),
        options.max_load_option,
        options.consent_options,
    )(function)


def _on_redis(function: F) -> F:
    return options.combined(options.output_options(), options.redis_options)(function)


@click.group(
    "bloom",
    cls=Group,
    short_help="Build Bloom filters that turn away ids which do not exist.",
    examples=[
        ("Build a filter of a table's primary key", "cachectl bloom build --table users"),
        ("Ask it about some ids", "cachectl bloom check users 7 8 9"),
    ],
)
def command() -> None:
    """Bloom filters from Postgres, in plain Redis strings that need no module.

    A filter answers "absent" or "maybe", and in any doubt "maybe".
    """


@command.command(
    short_help="Build a filter from a table or a query.",
    examples=[
        ("Of the primary key, named after the table", "cachectl bloom build --table users"),
        ("Of another column", "cachectl bloom build --table users --column email --name emails"),
        ("As a file for pybloom-live", "cachectl bloom build --table users --pybloom users.bloom"),
    ],
)
@_rows_options
@click.option("--name", help="The filter's name.  [default: the table's]")
@_error_rate_option
@click.option("--capacity", type=options.COUNT, help="[default: 1.5 times the rows, at least 10k]")
@click.option(
    "--counting",
    is_flag=True,
    help="Keep counters, four times the size, so that a follower can remove deleted rows.",
)
@click.option("--pybloom", type=options.FILE, help="Write this file, and leave Redis alone.")
@_upload_options
@both_servers
def build(
    table: str | None,
    columns: tuple[str, ...],
    where: str | None,
    query: str | None,
    name: str | None,
    error_rate: float,
    capacity: int | None,
    counting: bool,
    pybloom: str | None,
    allow_eviction: bool,
) -> None:
    """Read every key from one snapshot of Postgres, and swap the new filter in for the old.

    It asks only if that would evict keys, or replace something other than an earlier build.
    """
    from cachectl.cli.commands.bloom import building

    building.build(
        building.Rows(table, columns, where, query),
        name,
        error_rate,
        capacity,
        counting,
        pybloom,
        allow_eviction,
    )


@command.command(
    short_help="Put a pybloom-live file into Redis.",
    examples=[("Of integer ids", "cachectl bloom load users.bloom --name users --type integer")],
)
@click.argument("file", type=options.FILE)
@click.option("--name", help="The filter's name.  [default: the file's, without its suffix]")
@click.option(
    "--type",
    "key_type",
    type=options.choice("text", "integer", "uuid"),
    default="text",
    help="How to read lookups: with integer, 007 finds 7.  [default: text]",
)
@_upload_options
@_on_redis
def load(file: str, name: str | None, key_type: str, allow_eviction: bool) -> None:
    """Put a file of pybloom-live's BloomFilter.tofile into Redis, with the same answers."""
    from cachectl.cli.commands.bloom import building

    building.load(file, name, key_type, allow_eviction)


@command.command(
    short_help="Ask whether values may be in a filter.",
    examples=[
        ("Some ids", "cachectl bloom check users 7 8 9"),
        ("A value a line", "cachectl bloom check emails - < emails.txt"),
        ("A composite key, as CSV", "cachectl bloom check members 7,admin"),
    ],
)
@click.argument("name")
@click.argument("values", metavar="VALUE...", nargs=-1, required=True)
@_on_redis
def check(name: str, values: tuple[str, ...]) -> None:
    """Answer "maybe" or "absent" for each VALUE; - reads a value a line. Exits 0 on either."""
    from cachectl.cli.commands.bloom import querying

    querying.check(name, values)


@command.command(
    short_help="Add values to a filter.",
    examples=[("After inserting two rows", "cachectl bloom add users 1001 1002")],
)
@click.argument("name")
@click.argument("values", metavar="VALUE...", nargs=-1, required=True)
@options.shared("-y", "--yes", is_flag=True, hidden=True)
@_on_redis
def add(name: str, values: tuple[str, ...]) -> None:
    """Add each VALUE, also to a build under way; - reads a value a line. It creates no filter."""
    from cachectl.cli.commands.bloom import querying

    querying.add(name, values)


@command.command(
    short_help="Show a filter's age, fill, error rate and what updates it.",
    examples=[("One filter", "cachectl bloom info users")],
)
@click.argument("name")
@options.max_load_option
@_on_redis
def info(name: str) -> None:
    """Show a filter's age, fill and present error rate, and who keeps it current."""
    from cachectl.cli.commands.bloom import querying

    querying.info(name)


@command.command(
    "list", short_help="List the filters.", examples=[("All of them", "cachectl bloom list")]
)
@options.max_load_option
@_on_redis
def list_all() -> None:
    """List the filters, with their state and who keeps each current."""
    from cachectl.cli.commands.bloom import querying

    querying.list_all()


@command.command(
    short_help="Check that every row is in a filter.",
    examples=[
        ("Against what it was built from", "cachectl bloom verify users"),
        ("A loaded file, against a table", "cachectl bloom verify users --table users"),
    ],
)
@click.argument("name")
@_rows_options
@options.max_load_option
@options.shared("-y", "--yes", is_flag=True, hidden=True)
@both_servers
def verify(
    name: str, table: str | None, columns: tuple[str, ...], where: str | None, query: str | None
) -> Exit:
    """Check that every row is in the filter. Exits 1 if any is not."""
    from cachectl.cli.commands.bloom import building

    return building.verify(name, building.Rows(table, columns, where, query))


@command.command(
    short_help="Delete a filter.", examples=[("One filter", "cachectl bloom drop users")]
)
@click.argument("name")
@options.consent_options
@_on_redis
def drop(name: str) -> None:
    """Delete a filter. Its readers then get "maybe", and a follower builds it again."""
    from cachectl.cli.commands.bloom import querying

    querying.drop(name)


@command.command(
    short_help="Work out a filter's size, with no server.",
    examples=[("Ten million keys at 0.1%", "cachectl bloom plan --capacity 10M --error-rate 0.1%")],
)
@click.option("--capacity", type=options.COUNT, required=True, help="How many keys it must hold.")
@_error_rate_option
@options.output_options()
def plan(capacity: int, error_rate: float) -> None:
    """Work out the bits, hashes and size of a filter, beside those of a counting filter."""
    from cachectl.cli.commands.bloom import querying

    querying.plan(capacity, error_rate)
