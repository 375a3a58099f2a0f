-- Reads or swaps the deadlines of KEYS, in Unix milliseconds; -1 is no TTL and -2 no key.
-- No shebang: Redis 6.2 rejects one, and without it this also runs on a full server.
-- deadlines.py gives it `step`, the outcomes and the other names in capitals.
local call = redis.call

local function clock()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local now = clock()

-- It has the arguments of `call`, which then needs no wrapper.
local reader, deadline = ARGV[2], call

if reader == 'PTTL' then
  -- Redis 6.2. The sum is exact when the clock reads the same before and after.
  deadline = function(_, key)
    for _ = 1, 10 do
      local before, ttl = now, call('PTTL', key)
      now = clock()
      if ttl < 0 then return ttl end
      if now == before then return now + ttl end
    end
    return -2
  end
end

local results = {}
if step == 'read' then
  for i = 1, #KEYS do results[i] = deadline(reader, KEYS[i]) end
  return results
end

-- ARGV[3] holds two doubles for each key: the deadline that it must have, and its new one.
local pairs_of_doubles, spare_streams, unpack = ARGV[3], ARGV[4] == '1', struct.unpack

-- cachectl.client keeps its load lock in the first bytes of an entry.
local function lock_check(key)
  local head = redis.pcall('GETRANGE', key, 0, LOCK_OFFSET)
  if type(head) == 'string' then
    local ours = #head > LOCK_OFFSET and string.sub(head, 1, #MAGIC) == MAGIC
    return ours and string.sub(head, -1) ~= FREE and LEASE
  end
  return not string.find(head.err, 'WRONGTYPE') and EXPIRING -- denied, so there is no telling
end

local keys, skipped = KEYS, false
for i = 1, #keys do
  local key = keys[i]
  local old, new = unpack('<dd', pairs_of_doubles, i * 16 - 15)
  local actual, result = deadline(reader, key), CHANGED
  if actual ~= old then
    result = actual == -2 and VANISHED or actual == new and ALREADY_SPREAD or REWRITTEN
  elseif new == -1 then
    call('PERSIST', key)
  elseif new < now + LEAST_TTL_MS then
    result = EXPIRING
  elseif old == -1 and spare_streams and call('TYPE', key).ok == 'stream' then
    result = STATE
  else
    result = old ~= -1 and old <= now + LONGEST_LOCK_MS and lock_check(key) or CHANGED
    if result == CHANGED then call('PEXPIREAT', key, new) end
  end
  results[i], skipped = result, skipped or result ~= CHANGED
end
-- An empty reply says that all were changed.
return skipped and results or {}
