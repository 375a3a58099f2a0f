import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.bloom.support import Shop


@pytest.fixture
def shop(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as made:
        made.sql("CREATE TABLE products (id int PRIMARY KEY, price int NOT NULL)")
        made.address = conninfo_to_dict(made.dsn)
        made.sqlalchemy = "://{user}:{password}@{host}:{port}/{dbname}".format(**made.address)
        yield made
