"""The man pages."""

import inspect
from collections.abc import Iterator

import click

from cachectl import RELEASE_DATE, __version__
from cachectl.audit.rule import all_rules
from cachectl.checklist.gate import all_gates
from cachectl.cli.command import Command, Group
from cachectl.cli.main import cli
from cachectl.edge.rule import edge_rules
from cachectl.report import roff
from cachectl.stampede.scenarios import SCENARIOS

_EXIT_STATUS = [
    ("0", "Done."),
    ("1", "A gate failed."),
    ("2", "Wrong usage or config, or consent is missing."),
    ("3", "Could not finish, or could not see most of what it was to check."),
    ("130", "Interrupted."),
    ("141", "The reader of its output left early."),
]
# Each with the option that a command must have for it to apply.
_ENVIRONMENT = [
    ("url", "REDIS_URL", "The Redis to use, unless an option names one."),
    ("url", "REDISCLI_AUTH", "Its password, unless the URL or an option has one."),
    ("url", "CACHECTL_PASSWORD_COMMAND", "As --password-command. It comes before REDISCLI_AUTH."),
    ("dsn", "DATABASE_URL", "The Postgres to use, unless --dsn names one; then libpq's PG* apply."),
    ("journal", "XDG_STATE_HOME", "Where journals go."),
    ("keep", "CACHECTL_SANDBOX_REDIS", "A conda-forge package to run, such as valkey-server."),
    ("keep", "CACHECTL_SANDBOX_POSTGRES", "Likewise, such as postgresql=14."),
    ("", "NO_COLOR", "Turns colour off."),
    ("", "CACHECTL_TRACEBACK", "Shows the traceback of an unexpected error."),
]
_FILES = [
    ("", "cachectl.toml, pyproject.toml", "The config; see cachectl.toml(5)."),
    ("journal", "~/.local/state/cachectl/", "Journals of rejitter."),
    ("keep", "~/.cache/cachectl/", "Downloaded servers; /var/cache/cachectl/ for root."),
]
CONFIG_KEYS = {
    "version": "The file's format, which is 1.",
    "url": "The Redis to use, unless an option or REDIS_URL names one.",
    "dsn": "The Postgres to use, unless --dsn or DATABASE_URL names one.",
    "critical_tables": "A list of the tables that the checklist wants followed; [] for none.",
    "metrics_url": "An exporter of hits by family, for the keyspace-telemetry gate.",
    "edge_urls": "A list of pages for cachectl edge, and for the tier-coherence gate.",
    "machine_memory": "Each server's RAM, where INFO hides it or shows the host's.",
    "families": "Each [[families]] has a pattern, a Redis glob; the first match wins. Optional are "
    "kind (cache, state, index or unknown), no_ttl_reason and no_evict_reason.",
    "stale_checks": "Each [[stale_checks]] has a key template and a query, or else an app, as "
    "cachectl stale takes them. Optional are ignore_fields and settle.",
    "thresholds": "Each [thresholds.RULE] changes limits that are listed below.",
    "waivers": "Each [[waivers]] has a rule, optionally with a family or a url, or else a gate; "
    "a reason; and until, its last day.",
    "attestations": (
        "Each [[attestations]] has a gate, a reason and until, which is at most a year ahead. An "
        "attestation stands in for missing evidence, and never overrides evidence against the "
        "gate."
    ),
}
_CONFIG_EXAMPLE = """\
[[families]]
pattern = "cart:*"
kind = "state"
[[waivers]]
rule = "missing-ttl"
family = "search:*"
reason = "Fixed in the next release"
until = 2030-06-30"""


def contexts(ctx: click.Context | None = None) -> Iterator[click.Context]:
    """One for every command and group."""
    ctx = ctx or click.Context(cli, info_name="cachectl")
    yield ctx
    if isinstance(group := ctx.command, Group):
        for name in group.list_commands(ctx):
            if command := group.get_command(ctx, name):
                yield from contexts(click.Context(command, ctx, name))


def _name(ctx: click.Context) -> str:
    return ctx.command_path.replace(" ", "-")


def all_pages() -> dict[str, str]:
    pages = {f"{_name(ctx)}.1": _command_page(ctx) for ctx in contexts()}
    return pages | {"cachectl.toml.5": _config_page()}


def _page(name: str, section: int, parts: dict[str, list[str]]) -> str:
    return roff.page(name, section, RELEASE_DATE, f"cachectl {__version__}", parts)


def _command_page(ctx: click.Context) -> str:
    command = ctx.command
    assert isinstance(command, Command)
    below = list(contexts(ctx))
    options = {"", *(param.name for each in below for param in each.command.params)}
    children = [each for each in below if each.parent is ctx]
    related = [*filter(None, [ctx.parent]), *children]
    usage = " ".join([ctx.command_path, *command.collect_usage_pieces(ctx)])
    return _page(
        _name(ctx),
        1,
        {
            "NAME": roff.prose(f"{_name(ctx)} - {_summary(ctx)}"),
            "SYNOPSIS": roff.prose(usage),
            "DESCRIPTION": roff.paragraphs(inspect.cleandoc(command.help or "")),
            "COMMANDS": roff.items([(each.info_name or "", _summary(each)) for each in children]),
            **{
                title.upper(): roff.items(rows)
                for title, rows in command.option_sections(ctx).items()
            },
            **_reference(command.name or ""),
            "EXIT STATUS": roff.items(_EXIT_STATUS),
            "ENVIRONMENT": roff.items([(a, b) for needs, a, b in _ENVIRONMENT if needs in options]),
            "FILES": roff.items([(a, b) for needs, a, b in _FILES if needs in options]),
            "EXAMPLES": [
                line
                for purpose, example in command.examples
                for line in (".PP", *roff.prose(f"{purpose}:"), *roff.literal([example]))
            ][1:],
            "SEE ALSO": roff.prose(
                ", ".join([*(f"{_name(e)}(1)" for e in related), "cachectl.toml(5)"])
            ),
        },
    )


def _summary(ctx: click.Context) -> str:
    return ctx.command.get_short_help_str(limit=100)


def _reference(command: str) -> dict[str, list[str]]:
    if command in ("audit", "edge"):
        rules = (all_rules() if command == "audit" else edge_rules()).values()
        return {"RULES": roff.items([(r.id, f"{r.what} {r.why} {r.fix}") for r in rules])}
    if command == "checklist":
        return {"GATES": roff.items([(gate.id, gate.holds_when) for gate in all_gates()])}
    if command == "stampede-test":
        stories = [(each.name, f"{each.story.capitalize()}.") for each in SCENARIOS.values()]
        return {"SCENARIOS": roff.items(stories)}
    return {}


def _config_page() -> str:
    thresholds = [
        (f"{rule.id}.{name}", f"{threshold.default}: {threshold.meaning}.")
        for rule in all_rules().values()
        for name, threshold in rule.thresholds.items()
    ]
    description = (
        "cachectl reads the file given with --config, or else the nearest cachectl.toml or "
        "[tool.cachectl] table of a pyproject.toml, searching upward to the repository's root. "
        "cachectl init starts one.\n\nThe file is TOML in UTF-8, of at most 1 MiB. An unknown key "
        "is an error that names the nearest right one."
    )
    return _page(
        "cachectl.toml",
        5,
        {
            "NAME": roff.prose(
                "cachectl.toml - key families, thresholds, waivers and attestations"
            ),
            "DESCRIPTION": roff.paragraphs(description),
            "KEYS": roff.items(list(CONFIG_KEYS.items())),
            "THRESHOLDS": roff.items(thresholds),
            "EXIT STATUS": roff.prose("A command exits 2 if its config file has a mistake."),
            "ENVIRONMENT": roff.prose("REDIS_URL and DATABASE_URL come before url and dsn."),
            "FILES": roff.prose("cachectl.toml, pyproject.toml"),
            "EXAMPLES": roff.literal(_CONFIG_EXAMPLE.splitlines()),
            "SEE ALSO": roff.prose("cachectl(1), cachectl-init(1)"),
        },
    )
