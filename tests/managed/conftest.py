from tests.bloom.conftest import filter_server, shop

__all__ = ["filter_server", "shop"]
