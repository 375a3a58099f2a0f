<?php
// Arguments: Redis's URL, Postgres's URL.
foreach (['Illuminate/Cache', 'Illuminate/Database', 'Illuminate/Redis', 'Symfony/Component/Cache'] as $package) {
    require "$package/autoload.php";
}

use Illuminate\Cache\{RedisStore, Repository};
use Illuminate\Database\Capsule\Manager;
use Illuminate\Redis\RedisManager;
use Symfony\Component\Cache\Adapter\{RedisAdapter, RedisTagAwareAdapter};
use Symfony\Component\Cache\Marshaller\{DefaultMarshaller, DeflateMarshaller};

class Product extends Illuminate\Database\Eloquent\Model {}

enum Shelf { case Top; }

class Entity
{
    public Shelf $shelf = Shelf::Top;
    public Entity $itself;

    public function __construct(
        private int $id, protected string $name, public int $stock, private DateTimeImmutable $updatedAt,
    ) {
        $this->itself = $this;
    }
}

$db = new Manager();
$db->addConnection(['driver' => 'pgsql', 'url' => $argv[2]]);
$db->bootEloquent();
$server = parse_url($argv[1]);
$laravel = fn (array $options = []) => new Repository(new RedisStore(new RedisManager(
    null, 'phpredis', ['default' => ['host' => $server['host'], 'port' => $server['port'], ...$options]],
)));
$redis = RedisAdapter::createConnection($argv[1]);
$symfony = [
    'symfony-igbinary' => new RedisAdapter($redis, 'symfony-igbinary', 0, new DefaultMarshaller(true)),
    'symfony-serialize' => new RedisAdapter($redis, 'symfony-serialize', 0, new DefaultMarshaller(false)),
    'symfony-deflate' => new RedisAdapter($redis, 'symfony-deflate', 0, new DeflateMarshaller(new DefaultMarshaller())),
    'symfony-tagged' => new RedisTagAwareAdapter($redis, 'symfony-tagged'),
];

foreach (Product::orderBy('id')->get() as $product) {
    $id = $product->id;
    $row = $db->getConnection()->table('products')->find($id);
    $cache = $laravel();
    $cache->put("laravel-model:$id", $product, 3600);
    $cache->put("laravel-array:$id", $product->toArray(), 3600);
    $cache->put("laravel-row:$id", $row, 3600);
    $cache->put("laravel.name:$id", $product->name, 3600);
    $cache->put("laravel.stock:$id", $product->stock, 3600);
    $cache->put("laravel.list:$id", Product::all(), 3600);

    $updated = (new DateTimeImmutable($row->updated_at))->setTimezone(new DateTimeZone('Asia/Tokyo'));
    $entity = new Entity($id, $row->name, $row->stock, $updated);
    foreach ($symfony as $name => $pool) {
        $pool->get("$id", function ($item) use ($name, $entity) {
            $item->expiresAfter(3600);
            usleep(2000);
            if ($name === 'symfony-tagged') {
                $item->tag('products');
            }
            return $entity;
        });
    }

    foreach (['zstd' => Redis::COMPRESSION_ZSTD, 'lz4' => Redis::COMPRESSION_LZ4] as $name => $method) {
        $client = new Redis();
        $client->connect($server['host'], $server['port']);
        $client->setOption(Redis::OPT_SERIALIZER, Redis::SERIALIZER_IGBINARY);
        $client->setOption(Redis::OPT_COMPRESSION, $method);
        $client->set("phpredis-$name:$id", $product);
    }
    $redis->set("php-base64-gzip:$id", base64_encode(gzencode(serialize($row))));
}
