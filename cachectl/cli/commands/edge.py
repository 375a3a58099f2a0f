from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.headers import CommandWithHeaders
from cachectl.errors import CannotFinish, Exit, UsageError
from cachectl.report.formats import FORMATS

if TYPE_CHECKING:
    from cachectl.findings.rule import Severity


@click.command(
    "edge",
    cls=CommandWithHeaders,
    short_help="Say how a CDN or proxy will cache a page.",
    examples=[
        ("One page", "cachectl edge https://shop.example/products/7"),
        ("Does it differ with a login?", "cachectl edge https://shop.example/ --header @login.txt"),
        ("The config's edge_urls, in CI", "cachectl edge --fail-on warning --format junit"),
    ],
)
@click.argument("urls", metavar="[URL]...", nargs=-1)
@options.header_option("Also request the page with this header, and compare the two; repeatable.")
@options.shared(
    "-y",
    "--yes",
    is_flag=True,
    help="Send your headers even if a cache could then show your page to visitors.",
)
@options.fail_on_option
@click.option("--all", "everything", is_flag=True, help="List every finding, as -o FILE does.")
@click.option(
    "--timeout",
    type=options.DURATION.at_most("5m"),
    default="10s",
    show_default=True,
    help="Longest time for one request.",
)
@click.option("--cacert", type=options.FILE, help="Authority that signed the site's certificate.")
@click.option("--insecure", is_flag=True, help="Do not verify the site's certificate.")
@options.output_options(*FORMATS)
def command(
    urls: tuple[str, ...],
    headers: tuple[str, ...],
    fail_on: "Severity | None",
    everything: bool,
    timeout: float,
    cacert: str | None,
    insecure: bool,
) -> Exit:
    """Say how the RFC, Varnish, nginx, Cloudflare, Fastly and CloudFront would cache each URL, and
    whether any would give one user's page to another.

    It sends a handful of GET requests for each, and follows no redirect. Requests with your headers
    add a random parameter to the URL, so that visitors do not get a cached copy of your page. With
    no URL it takes the config's edge_urls. Cookies, tokens and bodies never appear in its output.
    """
    import datetime

    from cachectl.cli.invocation import Invocation
    from cachectl.edge.document import edge_data, edge_document, risk_document
    from cachectl.edge.judge import judge_pages
    from cachectl.edge.page import mostly_unseen
    from cachectl.edge.probe import probe_all
    from cachectl.edge.rule import edge_rules
    from cachectl.findings.suite import suite_of
    from cachectl.report.progress import ProgressLine
    from cachectl.servers.http import HttpOptions, read_headers

    run = Invocation()
    if not (urls := urls or run.config.edge_urls or ()):
        raise UsageError("give a URL", "Or list edge_urls in the config.")
    given = HttpOptions(read_headers(headers), timeout, cacert, insecure)
    with ProgressLine("Asking", "URLs") as progress:
        pages = probe_all(urls, given, progress, agreed=run.options.yes)
    if any(page.withheld for page in pages) and run.offer("Send them?", risk_document(pages)):
        with ProgressLine("Asking", "URLs") as progress:
            pages = probe_all(urls, given, progress, agreed=True)
    assessment, rules = judge_pages(pages, run.config, datetime.date.today()), edge_rules().values()
    run.emit(
        edge_data(pages, assessment),
        lambda: edge_document(pages, assessment, everything=everything or run.writes_a_file),
        lambda: suite_of(assessment, list(rules), "edge", fail_on or "warning", run.config_name),
    )
    if failed := next((page for page in pages if page.failure), None):
        raise CannotFinish(f"the report is partial: {failed.url}: {failed.failure}")
    if fail_on and assessment.reaches(fail_on):
        return Exit.GATE_FAILED
    if why := mostly_unseen(pages):
        raise CannotFinish(f"this is no all-clear: {why}")
    return Exit.DONE
