-- Reads or swaps the deadlines of KEYS, in Unix milliseconds; -1 is no TTL and -2 no key.
-- No shebang: Redis 6.2 rejects one, and without it this also runs on a full server.
local call, step = redis.call, ARGV[1]

local function clock()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local now = clock()

local function deadline(key) return call('PEXPIRETIME', key) end

if ARGV[2] == 'PTTL' then
  -- Redis 6.2. The sum is exact when the clock reads the same before and after.
  deadline = function(key)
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
if step == 'cachectl:read' then
  for i = 1, #KEYS do results[i] = deadline(KEYS[i]) end
  return results
end

-- ARGV[3] holds two doubles for each key: the deadline that it must have, and its new one.
local CHANGED, VANISHED, REWRITTEN, EXPIRING, LEASE, STATE, IN_PLACE = 0, 1, 2, 3, 4, 5, 8
local pairs_of_doubles, longest_lease, least_ttl = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local spare_streams, unpack = ARGV[6] == '1', struct.unpack

-- cachectl.client keeps its lease in the first six bytes of an entry.
local function lease_check(key)
  local head = redis.pcall('GETRANGE', key, 0, 5)
  if type(head) == 'string' then return string.find(head, '^\255CC..[^%-]') and LEASE end
  return not string.find(head.err, 'WRONGTYPE') and EXPIRING -- denied, so there is no telling
end

for i = 1, #KEYS do
  local key = KEYS[i]
  local old, new = unpack('<dd', pairs_of_doubles, i * 16 - 15)
  local actual, result = deadline(key), CHANGED
  if actual ~= old then
    result = actual == -2 and VANISHED or actual == new and IN_PLACE or REWRITTEN
  elseif new == -1 then
    call('PERSIST', key)
  elseif new < now + least_ttl then
    result = EXPIRING
  elseif old == -1 and spare_streams and call('TYPE', key).ok == 'stream' then
    result = STATE
  else
    result = old ~= -1 and old <= now + longest_lease and lease_check(key) or CHANGED
    if result == CHANGED then call('PEXPIREAT', key, new) end
  end
  results[i] = result
end
return results
