"""What a run costs where the provider bills each command."""

from cachectl.protocol.providers import Provider

# About 6,000 commands, where the usual sample would use up a free month and half of the next.
SAMPLE = 2000
EVERY_S = 86_400
OBSERVE_EVERY_S = 3600
FOR_A_PROBE = 3  # commands, for each key that an audit examines
FOR_A_COMPARISON = 5
FOR_A_DISCOVERY = 10  # for each name, if every family is small and is tried again in parts
FOR_A_NEW_TTL = 10  # 6 from Redis 7, which reads a deadline with no script
FOR_A_WARMED_KEY = 20  # with those of the application's load
FOR_A_REQUEST = 4  # of a stampede, where most miss


def bills(provider: Provider | None) -> bool:
    return bool(provider and provider.bills_commands)


def cost(provider: Provider | None, commands: float | str) -> str | None:
    """A sentence, if it is billed. `commands` may be in words, where the count is not known."""
    if not (provider and provider.bills_commands):
        return None
    count = commands if isinstance(commands, str) else f"{commands:,.0f}"
    return f"{provider.name} bills each command, and this sends up to about {count}."
