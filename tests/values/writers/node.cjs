// Arguments: Redis's URL, Postgres's URL.
const { Keyv } = require("keyv");
const KeyvRedis = require("@keyv/redis").default;
const KeyvBrotli = require("@keyv/compress-brotli").default;
const KeyvGzip = require("@keyv/compress-gzip").default;
const Redis = require("ioredis");
const { Client } = require("pg");

async function main([redisUrl, postgresUrl]) {
  const db = new Client(postgresUrl);
  await db.connect();
  const { rows } = await db.query("SELECT * FROM products ORDER BY id");
  const redis = new Redis(redisUrl);
  const keyv = (options) =>
    new Keyv({ store: new KeyvRedis(redisUrl), namespace: undefined, useKeyPrefix: false, ...options });
  const [plain, brotli, gzip] = [{}, { compression: new KeyvBrotli() }, { compression: new KeyvGzip() }].map(keyv);
  for (const row of rows) {
    await plain.set(`keyv:${row.id}`, row, 3600e3);
    await plain.set(`keyv-lasting:${row.id}`, row);
    await plain.set(`keyv-twice:${row.id}`, JSON.stringify(row), 3600e3);
    await plain.set(`keyv.name:${row.id}`, row.name, 3600e3);
    await plain.set(`keyv-lasting.stock:${row.id}`, row.stock);
    await plain.set(`keyv.list:${row.id}`, rows, 3600e3);
    await brotli.set(`keyv-brotli:${row.id}`, row, 3600e3);
    await gzip.set(`keyv-gzip:${row.id}`, JSON.stringify(row), 3600e3);
    await redis.hset(`ioredis-hash:${row.id}`, { ...row, settings: JSON.stringify(row.settings) });
  }
  process.exit();
}

main(process.argv.slice(2));
