"""The managed services and forks that cachectl knows by name.

What a server allows is found out by asking it. This table words the advice, and holds what asking
cannot tell: what is billed, which figures mislead, and where a setting is changed.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Provider:
    id: str
    name: str
    source: str  # of what it lacks
    host: str = ""  # how its host names end, as a regular expression
    marks: Mapping[str, str] = field(default_factory=dict)  # fields of INFO, and what each matches
    lacks: tuple[str, ...] = ()  # commands, with or without a subcommand
    # How each setting that can be changed is: a command for a shell, or after # a sentence.
    settings: Mapping[str, str] = field(default_factory=dict)
    bills_commands: bool = False
    monitor_is_deaf: bool = False  # a MONITOR connection takes no more commands
    idle_times_are_zero: bool = False

    def refuses(self, command: str) -> bool:
        """`command` is in capitals, and may go on with arguments."""
        return any(f"{command} ".startswith(f"{lacked} ") for lacked in self.lacks)

    def setting(self, name: str, value: str) -> str:
        """One line of a fix."""
        how = self.settings.get(name, "# {provider} has no known way to set {name} to {value}.")
        return how.format(provider=self.name, name=name, value=value, camel=_camel_case(value))


def _camel_case(policy: str) -> str:
    """Azure Managed Redis spells allkeys-lru as AllKeysLRU."""
    words = {"allkeys": "AllKeys", "noeviction": "NoEviction"}
    words |= {word: word.upper() for word in ("lru", "lfu", "ttl")}
    return "".join(words.get(word, word.title()) for word in policy.split("-"))


def _each(names: str, how: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), how)


# No service leaves the running of its servers to its customers.
_ADMINISTRATION = ("BGSAVE", "BGREWRITEAOF", "FAILOVER", "ACL SETUSER", "DEBUG")
_AWS_SETTINGS = "maxmemory-policy maxmemory-samples timeout activedefrag active-defrag-ignore-bytes"
_AWS_VALUES = (
    '"${{PARAMETER_GROUP:?}}" --parameter-name-values ParameterName={name},ParameterValue={value}'
)
_AWS_DOCS = "https://docs.aws.amazon.com/AmazonElastiCache/latest/dg/SupportedCommands.html"
_AZURE_CACHE = '"${{REDIS_INSTANCE:?}}" --resource-group "${{RESOURCE_GROUP:?}}"'
_REDIS_SOFTWARE_LACKS = (*_ADMINISTRATION, "MEMORY PURGE", "SELECT")


def _limit_by(what: str) -> dict[str, str]:
    return {"maxmemory": f"# On {{provider}}, choose {what} that holds {{value}}."}


# The first that fits is taken.
_ALL = (
    Provider(
        "elasticache-serverless",
        "ElastiCache Serverless",
        _AWS_DOCS,
        host=r"\.serverless\.\w+\.cache\.amazonaws\.com(\.cn)?",
        marks={"os": "Amazon ElastiCache", "run_id": "0"},
        lacks=(
            *(*_ADMINISTRATION, "CONFIG", "MONITOR", "MEMORY", "OBJECT", "SLOWLOG", "KEYS"),
            *("CLIENT ID", "CLIENT LIST", "CLIENT KILL", "CLIENT TRACKING"),
        ),
        settings={
            "maxmemory-policy": "# {provider} always uses volatile-lru. {value} needs nodes.",
            "maxmemory": "# On {provider}, the usage limit for data storage must hold {value}.",
            "requirepass": "# On {provider}, give the cache a user group.",
        },
    ),
    Provider(
        "elasticache",
        "ElastiCache",
        _AWS_DOCS,
        host=r"\.cache\.amazonaws\.com(\.cn)?",
        marks={"os": "Amazon ElastiCache"},
        lacks=(*_ADMINISTRATION, "CONFIG"),
        settings={
            **_each(
                f"{_AWS_SETTINGS} repl-backlog-size",
                "aws elasticache modify-cache-parameter-group --cache-parameter-group-name "
                + _AWS_VALUES,
            ),
            **_limit_by("a node type"),
            "requirepass": "# On {provider}, give the cluster an AUTH token or a user group.",
        },
    ),
    Provider(
        "memorydb",
        "MemoryDB",
        "https://docs.aws.amazon.com/memorydb/latest/devguide/restrictedcommands.html",
        host=r"\.memorydb\.[\w-]+\.amazonaws\.com(\.cn)?",
        marks={"os": "Amazon MemoryDB"},
        lacks=(*_ADMINISTRATION, "CONFIG"),
        settings={
            **_each(
                _AWS_SETTINGS,
                f"aws memorydb update-parameter-group --parameter-group-name {_AWS_VALUES}",
            ),
            **_limit_by("a node type"),
            "requirepass": "# On {provider}, give the cluster an ACL other than open-access.",
        },
    ),
    Provider(
        "memorystore",
        "Memorystore for Redis",
        "https://cloud.google.com/memorystore/docs/redis/product-constraints",
        lacks=(*_ADMINISTRATION, "CLIENT", "CLUSTER", "COMMAND", "CONFIG", "MONITOR", "OBJECT"),
        settings={
            **_each(
                "maxmemory-policy timeout activedefrag",
                'gcloud redis instances update "${{REDIS_INSTANCE:?}}" --region "${{REGION:?}}" '
                "--update-redis-config {name}={value}",
            ),
            **_limit_by("a size, and a maxmemory-gb,"),
            "requirepass": "# On {provider}, turn on AUTH for the instance.",
        },
    ),
    Provider(
        "memorystore-valkey",
        "Memorystore for Valkey",
        "https://docs.cloud.google.com/memorystore/docs/valkey/supported-commands",
        lacks=(*_ADMINISTRATION, "CONFIG", "MONITOR", "MEMORY PURGE", "CLIENT NO-TOUCH"),
        settings={
            **_each(
                "maxmemory-policy maxclients",
                'gcloud memorystore instances update "${{REDIS_INSTANCE:?}}" '
                '--location "${{REGION:?}}" --update-engine-configs {name}={value}',
            ),
            **_limit_by("a node type"),
            "requirepass": "# On {provider}, use an instance with IAM authentication.",
        },
    ),
    Provider(
        "azure-cache",
        "Azure Cache for Redis",
        "https://learn.microsoft.com/azure/azure-cache-for-redis/cache-configure",
        host=r"\.redis\.cache\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)",
        marks={"maxfragmentationmemory_reservation": ".+"},
        lacks=(*_ADMINISTRATION, "CONFIG", "ACL"),
        settings={
            "maxmemory-policy": f"az redis update --name {_AZURE_CACHE} "
            "--set redisConfiguration.{name}={value}",
            **_limit_by("a cache size"),
            "requirepass": "# On {provider}, turn off access without authentication.",
        },
    ),
    Provider(
        "azure-managed",
        "Azure Managed Redis",
        "https://learn.microsoft.com/azure/redis/best-practices-client-libraries",
        host=r"\.(redis|redisenterprise\.cache)\.azure\.net",
        lacks=_REDIS_SOFTWARE_LACKS,
        settings={
            "maxmemory-policy": f"az redisenterprise database update --cluster-name {_AZURE_CACHE} "
            "--eviction-policy {camel}",
            **_limit_by("a cache size"),
        },
    ),
    Provider(
        "redis-cloud",
        "Redis Cloud",
        "https://redis.io/docs/latest/operate/rs/references/compatibility/config-settings/",
        host=r"\.(redislabs\.com|redis-cloud\.com|rlrcp\.com|db\.redis\.io)",
        lacks=_REDIS_SOFTWARE_LACKS,
        settings={
            "maxmemory-policy": "# In the console of {provider}, set the data eviction policy "
            "to {value}.",
            "maxmemory": "# In the console of {provider}, the dataset size must hold {value}.",
            "requirepass": "# In the console of {provider}, give the default user a password.",
        },
    ),
    Provider(
        "upstash",
        "Upstash",
        "https://github.com/upstash/docs/tree/main/redis/commands",
        host=r"\.upstash\.io",
        marks={"upstash_version": ".+"},
        lacks=(
            *("BGSAVE", "BGREWRITEAOF", "FAILOVER", "OBJECT", "SLOWLOG", "MEMORY PURGE"),
            *("CLIENT KILL", "CLIENT TRACKING", "CLIENT NO-TOUCH"),
        ),
        settings={
            "maxmemory-policy": "# {provider} has no {value}, only the switch Eviction in its "
            "console, which can drop any key.",
            **_limit_by("a plan"),
        },
        bills_commands=True,
        monitor_is_deaf=True,
    ),
    Provider(
        "heroku",
        "Heroku",
        "https://devcenter.heroku.com/articles/heroku-redis",
        lacks=(*_ADMINISTRATION, "CONFIG"),
        settings={
            "maxmemory-policy": 'heroku redis:maxmemory --app "${{HEROKU_APP:?}}" --policy {value}',
            "timeout": 'heroku redis:timeout --app "${{HEROKU_APP:?}}" --seconds {value}',
            **_limit_by("a plan"),
        },
    ),
    Provider(
        "dragonfly",
        "Dragonfly",
        "https://www.dragonflydb.io/docs/command-reference/compatibility",
        marks={"dragonfly_version": ".+"},
        lacks=("OBJECT", "CLIENT NO-TOUCH", "COMMAND GETKEYS", "FAILOVER"),
        settings={
            "maxmemory-policy": "# {provider} has no {value}, only --cache_mode, which can drop "
            "any key.",
            "maxmemory": "# Start {provider} with --maxmemory={value}.",
            "maxclients": "# Start {provider} with --maxclients={value}.",
            "requirepass": "# Start {provider} with --requirepass.",
        },
    ),
    Provider(
        "garnet",
        "Garnet",
        "https://microsoft.github.io/garnet/docs/commands/api-compatibility",
        marks={"garnet_version": ".+"},
        lacks=("RANDOMKEY", "CLIENT TRACKING", "CLIENT NO-TOUCH", "MEMORY PURGE"),
        settings={
            "maxmemory": "# Start {provider} with a --memory of {value}.",
            "requirepass": "# Start {provider} with --auth Password and --password.",
        },
        idle_times_are_zero=True,
    ),
)
PROVIDERS = {each.id: each for each in _ALL}


def recognise(host: str, info: Mapping[str, str]) -> Provider | None:
    """By its host name, or by INFO, which a tunnel or a name of the user's own leaves as it is."""
    # A serverless cache that runs Redis OSS shows its own name only as that of its replica.
    replica = re.match(r"ip=([^,]+)", info.get("slave0", ""))
    hosts = [host.lower().rstrip("."), replica[1] if replica else ""]
    for each in _ALL:
        if each.host and any(re.search(f"(?:{each.host})$", name) for name in hosts):
            return each
        fits = (re.fullmatch(pattern, info.get(name, "")) for name, pattern in each.marks.items())
        if each.marks and all(fits):
            return each
    return None
