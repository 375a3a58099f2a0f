"""The whole checklist beside a full audit. Run: python -m benchmarks.checklist"""

from benchmarks.harness import CACHECTL, fill_mixed, run, show
from cachectl.sandbox import Sandbox


def main() -> None:
    with Sandbox() as sandbox:
        server = sandbox.redis("maxmemory 1gb")
        fill_mixed(server.client(), 0, 100_000)
        audit = run(CACHECTL, "audit", "--full", "-u", server.url)
        show("audit --full, 100,000 keys", audit)
        app = ("--app", "cachectl.demo.shop:cache")
        checklist = run(CACHECTL, "checklist", "--full", *app, "-u", server.url)
        show(
            "checklist --full --app", checklist, f"{checklist.seconds / audit.seconds:.1f}× as long"
        )


if __name__ == "__main__":
    main()
