// Serves /users/ID from Keyv. Arguments: Redis's URL, the port, and "careful" to share loads,
// cache absent ids and give up on Redis after 100 ms. /loads has the seconds that each load took.
const { createServer } = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");
const { Keyv } = require("keyv");
const KeyvRedis = require("@keyv/redis").default;

const [url, port, careful] = process.argv.slice(2);
const cache = new Keyv({ store: new KeyvRedis(url), namespace: undefined, useKeyPrefix: false });
const [loads, flights] = [[], new Map()];
const inTime = (call) => (careful ? Promise.race([call, sleep(100)]) : call);

async function load(id) {
  const began = performance.now();
  await sleep(100);
  loads.push((performance.now() - began) / 1000);
  const user = id < 1e6 ? { id } : false;
  if (user || careful) await inTime(cache.set(`user:${id}`, user, 600e3));
  return user;
}

async function find(id) {
  const cached = await inTime(cache.get(`user:${id}`));
  if (cached !== undefined) return cached;
  if (!careful) return load(id);
  if (!flights.has(id)) flights.set(id, load(id).finally(() => flights.delete(id)));
  return flights.get(id);
}

const server = createServer(async (request, response) => {
  if (request.url === "/loads") return response.end(JSON.stringify(loads));
  response.statusCode = (await find(Number(request.url.split("/").pop()))) ? 200 : 404;
  response.end();
});
cache.get("user:0").then(() => server.listen(port, "127.0.0.1"));
