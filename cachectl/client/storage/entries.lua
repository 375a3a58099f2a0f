-- Every change to an entry, on one key and the server's clock. See docs/entry-format.md.
-- store.py gives it `step`, MAGIC and HEADER_BYTES. ARGV[2] is the caller's token.
-- A step that writes a lock or a mark ends with what a full server evicts by: see policy.py.
local key, token, evicts_by = KEYS[1], ARGV[2], ARGV[#ARGV]
local MONTH_MS, MOST_USED, NEWLY_USED = 2592000000, 255, 6

-- fakeredis has no struct library.
local function to_number(bytes)
  local number = 0
  for i = 1, #bytes do number = number * 256 + string.byte(bytes, i) end
  return number
end

local function to_bytes(number, width)
  local bytes = ''
  for _ = 1, width do
    bytes = string.char(number % 256) .. bytes
    number = math.floor(number / 256)
  end
  return bytes
end

local key_type = redis.call('TYPE', key)['ok']
local header = key_type == 'string' and redis.call('GETRANGE', key, 0, HEADER_BYTES - 1) or ''
local ours = #header == HEADER_BYTES and string.find(header, '^' .. MAGIC .. '[\1\2\3][VN%-][LWEM%-]')
local EMPTY = MAGIC .. '\2-'
if not ours then header = EMPTY .. '-' .. string.rep('\0', HEADER_BYTES - 6) end
local kind, lock = string.sub(header, 5, 5), string.sub(header, 6, 6)
local grace = to_number(string.sub(header, 11, 14))
local holder, deadline = string.sub(header, 15, 22), to_number(string.sub(header, 23, 30))
local loading = lock == 'L' or lock == 'W'
local held = loading and holder == token
-- A hash or a list under the key is somebody's data.
local foreign = key_type ~= 'string' and key_type ~= 'none'
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)

-- Each writer's token and deadline, for the marks that have not run out.
local marks = {}
if lock == 'M' then
  local found = redis.call('GETRANGE', key, HEADER_BYTES, -1)
  for at = 1, #found, 16 do
    local ends = to_number(string.sub(found, at + 8, at + 15))
    if ends > now then marks[string.sub(found, at, at + 7)] = ends end
  end
  if next(marks) == nil then lock, holder = '-', '' end
end

-- It is refused where the ACL lacks these commands, and the key then takes its chances.
local function set_frequency(frequency)
  local dumped = redis.pcall('DUMP', key)
  if type(dumped) == 'string' then
    redis.pcall('RESTORE', key, redis.call('PTTL', key), dumped, 'REPLACE', 'FREQ', frequency)
  end
end

-- A lock or a mark ends at its own deadline. Its key is made the last that a full server evicts.
local function set_without_content(bytes, life_ms, is_new)
  if evicts_by == 'ttl' then life_ms = MONTH_MS end
  redis.call('SET', key, bytes, 'PX', string.format('%d', life_ms))
  if evicts_by == 'lfu' and is_new then set_frequency(MOST_USED) end
end

local function hold(state, ends, life_ms)
  local pttl = redis.call('PTTL', key)
  -- The key must outlive its lock. The grace grows as much, so the value expires on time.
  local extend = kind ~= '-' and pttl >= 0 and pttl < ends - now
  if extend then grace = grace + ends - now - pttl end
  local changed = state .. string.sub(header, 7, 10) .. to_bytes(grace, 4) .. token .. to_bytes(ends, 8)
  if kind == '-' then
    set_without_content(EMPTY .. changed, life_ms, not held)
  else
    redis.call('SETRANGE', key, 5, changed)
    if extend then redis.call('PEXPIRE', key, string.format('%d', ends - now)) end
  end
end

-- Waiters also poll, so a denied PUBLISH is no failure.
local function wake_waiters()
  if lock == 'W' then redis.pcall('PUBLISH', ARGV[3], ARGV[4]) end
end

-- peek: nothing. It tells whether a process's copy still stands.
if step == 'peek' then return {header, redis.call('PTTL', key)} end

-- tag: the record's life in ms. The token is its version, if it has none yet.
if step == 'tag' then
  if foreign or lock == 'M' then return false end
  local version = key_type == 'string' and redis.call('GET', key) or ''
  if #version ~= #token then
    version = token
    redis.call('SET', key, version, 'PX', ARGV[3])
  elseif redis.call('PTTL', key) < tonumber(ARGV[3]) then
    redis.call('PEXPIRE', key, ARGV[3])
  end
  return version
end

-- A mark's holder is the writer that has had the key to itself all along.
-- write: 0, TTL ms, entry. Any other writer's is an evict.
if step == 'write' and lock == 'M' and holder == token then
  redis.call('DEL', key)
  redis.call('SET', key, ARGV[5], 'PX', ARGV[4])
  return 1
end

-- mark, evict: the mark's life in ms or 0, and 1 for its first time. Others' marks stay.
if step == 'mark' or step == 'evict' or step == 'write' then
  local life = tonumber(ARGV[3])
  marks[token] = life > 0 and now + life or nil
  local listed, last = '', 0
  for writer, ends in pairs(marks) do
    listed, last = listed .. writer .. to_bytes(ends, 8), math.max(last, ends)
  end
  -- First, because a full server lets a script go on once it has written.
  redis.call('DEL', key)
  if listed ~= '' then
    local none = string.rep('\0', 8)
    local alone = life > 0 and #listed == 16 and (ARGV[4] == '1' or lock == 'M' and holder == token)
    set_without_content(EMPTY .. 'M' .. none .. (alone and token or none) .. none .. listed, last - now, true)
  end
  return 1
end

-- acquire, wait, refresh: lock ms, the token of a fresh value to replace, 1 to exclude others,
-- and 1 if a string that is no entry is a value.
if step == 'acquire' or step == 'wait' or step == 'refresh' then
  if foreign then return {'foreign'} end
  if lock == 'M' then return {'marked'} end
  if held then return {'granted', token} end
  local pttl = redis.call('PTTL', key)
  local bare = ARGV[6] == '1' and key_type == 'string' and not ours
  if bare or kind ~= '-' and (pttl == -1 or pttl > grace) and holder ~= ARGV[4] then
    return {'fresh', redis.call('GET', key), pttl}
  end
  if lock ~= '-' and deadline > now and ARGV[5] == '1' then
    if not loading then return {'failed', holder} end
    -- Refused when memory is full, and then the waiter only polls.
    if lock == 'L' and step ~= 'refresh' then redis.pcall('SETRANGE', key, 5, 'W') end
    return {'busy', holder}
  end
  if holder == ARGV[4] then
    -- Left in place under our token, it would have each waiter replace our value in turn.
    if step ~= 'refresh' then kind = '-' end
  elseif loading then
    -- No eviction has come since that load began, so whichever ends first may store its value.
    -- Otherwise a load that is slower than its successor's start would never be stored.
    token = holder
  end
  hold(lock == 'W' and 'W' or 'L', now + tonumber(ARGV[3]), tonumber(ARGV[3]))
  return {'granted', token}
end

-- renew: lock ms, and the key's life in ms.
if step == 'renew' then
  if held then hold(lock, math.max(deadline, now + tonumber(ARGV[3])), tonumber(ARGV[4])) end
  return held and 1 or 0
end

-- commit, overwrite: channel, message, TTL ms or empty, entry. Only overwrite needs no lock.
if step == 'commit' or step == 'overwrite' then
  if foreign or lock == 'M' or not (held or step == 'overwrite') then return 0 end
  if evicts_by == 'lfu' and ours and kind == '-' then set_frequency(NEWLY_USED) end
  if ARGV[5] == '' then
    redis.call('SET', key, ARGV[6])
  else
    redis.call('SET', key, ARGV[6], 'PX', ARGV[5])
  end
  wake_waiters()
  return 1
end

-- release, discard: channel, message, ms for which to mark a failure. Only discard drops a value.
if not held then return 0 end
if ARGV[5] ~= '0' then
  hold('E', now + tonumber(ARGV[5]), tonumber(ARGV[5]))
elseif kind == '-' or step == 'discard' then
  redis.call('DEL', key)
else
  redis.call('SETRANGE', key, 5, '-')
end
wake_waiters()
return 1
