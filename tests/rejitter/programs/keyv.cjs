// Writes 300 entries with one deadline, reloads those that miss until just before it, and then
// counts the hits just after it. Arguments: Redis's URL, and the Unix time.
const { setTimeout: sleep } = require("node:timers/promises");
const { Keyv } = require("keyv");
const KeyvRedis = require("@keyv/redis").default;

async function main([url, deadline]) {
  const cache = new Keyv({ store: new KeyvRedis(url), namespace: undefined, useKeyPrefix: false });
  const leftMs = () => Math.round(deadline * 1000 - Date.now());
  const keys = Array.from({ length: 300 }, (_, id) => `keyv:${id}`);
  await cache.get(keys[0]); // so that connecting does not delay the first
  for (const key of keys) await cache.set(key, { key }, leftMs());
  console.log("written");
  while (leftMs() > 1000) {
    await sleep(500);
    for (const key of keys) {
      const isDue = leftMs() > 1000 && leftMs() < 8000;
      if (isDue && !(await cache.get(key))) await cache.set(key, { key }, 3600e3);
    }
  }
  await sleep(Math.max(leftMs() + 1000, 0));
  console.log((await cache.getMany(keys)).filter(Boolean).length);
  await cache.disconnect();
}

main(process.argv.slice(2));
