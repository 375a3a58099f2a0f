-- A write-behind counter. See docs/entry-format.md. counters.py gives it `step` and CHUNK.
local totals, batch, state, pushes = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
local function after(ms) return string.format('%d', now + tonumber(ms)) end

-- push: its id, the id of this process's last one, then names and amounts. A repeat adds nothing.
if step == 'push' then
  if redis.call('ZADD', pushes, 'NX', after(0), ARGV[2]) == 0 then return 0 end
  for at = 4, #ARGV, 2 do redis.call('HINCRBY', totals, ARGV[at], ARGV[at + 1]) end
  redis.call('ZREM', pushes, ARGV[3])
  -- Each process that ends abruptly leaves an id, and a job queue has one for each job.
  redis.pcall('ZREMRANGEBYRANK', pushes, 0, -10001)
  -- The rest go after a week.
  local old = redis.call('ZRANGEBYSCORE', pushes, 0, after(-604800000), 'LIMIT', 0, 10)
  for _, id in ipairs(old) do redis.call('ZREM', pushes, id) end
  return 1
end

local token = ARGV[2]
local found = redis.call('HMGET', state, 'id', 'holder', 'until', 'due')
-- A batch holds its own id, since a full server can evict `state`. Version 1 had it only there.
local ID = '\0id'
local id, held = redis.call('HMGET', batch, ID)[1] or found[1], found[2] == token

-- take: lock ms, a new batch id, ms to the next flush, and 1 to go before this one is due.
if step == 'take' then
  if held and id then return id end
  if found[2] and tonumber(found[3]) > now then return 'busy' end
  if ARGV[6] ~= '1' and tonumber(found[4] or 0) > now then return false end
  local unfinished = redis.call('EXISTS', batch) == 1
  if not unfinished and redis.call('EXISTS', totals) == 0 then
    redis.call('DEL', state)
    return false
  end
  -- First, because a full server lets a script go on once it has written, and this frees memory.
  redis.call('DEL', state)
  if not unfinished then redis.call('RENAME', totals, batch) end
  id = unfinished and id or ARGV[4]
  redis.call('HSET', batch, ID, id)
  redis.call('HSET', state, 'holder', token, 'until', after(ARGV[3]), 'due', after(ARGV[5]))
  return id
end

-- read: the batch's id, and a cursor. done: its id. Both work for a holder that lost its lock.
local is_current = id == ARGV[3]
if step == 'read' then return is_current and redis.call('HSCAN', batch, ARGV[4], 'COUNT', CHUNK) end
if step == 'done' then
  if is_current then
    redis.call('UNLINK', batch)
    redis.call('HDEL', state, 'holder')
  end
  return 1
end

-- hold: lock ms, or 0 to give it back.
if not held then return false end
redis.call('HDEL', state, 'holder')
if ARGV[3] ~= '0' then redis.call('HSET', state, 'holder', token, 'until', after(ARGV[3])) end
return 1
