"""Arguments: Redis's URL, Postgres's URL."""

import dataclasses
import pickle
import sys
import zoneinfo
from urllib.parse import urlsplit

import cachelib
import django
import dogpile.cache
import pydantic
import redis
import sqlalchemy
from django.conf import settings
from django.core.cache import caches
from django.db import models
from sqlalchemy.orm import DeclarativeBase, Session

redis_url, postgres = sys.argv[1], urlsplit(sys.argv[2])
OPTIONS = {
    **{
        f"django-redis-{name.lower()}": {
            "COMPRESSOR": f"django_redis.compressors.{name.lower()}.{name}Compressor"
        }
        for name in ("Zlib", "Gzip", "Lzma", "Lz4")
    },
    "django-redis": {},
    "django-redis-msgpack": {"SERIALIZER": "django_redis.serializers.msgpack.MSGPackSerializer"},
}
COMMON = {
    "BACKEND": "django_redis.cache.RedisCache",
    "LOCATION": redis_url,
    "KEY_FUNCTION": lambda key, *_: key,
}
DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": postgres.path[1:]}
DATABASE |= {"HOST": postgres.hostname, "PORT": postgres.port, "USER": postgres.username}
settings.configure(
    CACHES={name: COMMON | {"OPTIONS": options} for name, options in OPTIONS.items()},
    DATABASES={"default": DATABASE | {"PASSWORD": postgres.password}},
    INSTALLED_APPS=["__main__"],
)
django.setup()
engine = sqlalchemy.create_engine(postgres._replace(scheme="postgresql+psycopg").geturl())


class Product(models.Model):
    name = models.TextField()
    price = models.DecimalField(max_digits=10, decimal_places=2)
    stock = models.IntegerField()
    settings = models.JSONField()
    released = models.DateField()
    code = models.UUIDField()
    updated_at = models.DateTimeField()

    class Meta:
        app_label, db_table = "__main__", "products"


class Base(DeclarativeBase):
    pass


class Mapped(Base):
    __table__ = sqlalchemy.Table("products", Base.metadata, autoload_with=engine)


class Validated(pydantic.BaseModel):
    name: str
    stock: int
    updated_at: pydantic.AwareDatetime


@dataclasses.dataclass(slots=True)
class Slotted:
    name: str
    stock: int
    updated_at: object


client, session = redis.Redis.from_url(redis_url), Session(engine)
region = dogpile.cache.make_region().configure("dogpile.cache.redis", arguments={"url": redis_url})
for product in Product.objects.all():
    id, row = product.id, Product.objects.values().get(id=product.id)
    few = {"name": product.name, "stock": product.stock}
    for name in OPTIONS:
        caches[name].set(f"{name}:{id}", few if "msgpack" in name else product)
    caches["django-redis"].set(f"django-redis.name:{id}", product.name)
    caches["django-redis"].set(f"django-redis.list:{id}", Product.objects.all())
    cachelib.RedisCache(client).set(f"cachelib:{id}", row)
    region.set(f"dogpile-sqlalchemy:{id}", session.get(Mapped, id))
    result = session.execute(Mapped.__table__.select().where(Mapped.id == id)).one()
    region.set(f"dogpile-row:{id}", result)
    in_zone = product.updated_at.astimezone(zoneinfo.ZoneInfo("America/New_York"))
    client.set(f"pydantic:{id}", pickle.dumps(Validated(**few, updated_at=in_zone.isoformat())))
    client.set(f"dataclass:{id}", pickle.dumps(Slotted(**few, updated_at=in_zone)))
    for protocol in (0, 2):
        client.set(f"pickle-{protocol}:{id}", pickle.dumps(row, protocol))
