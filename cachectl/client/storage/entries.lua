-- Every change to an entry, on one key and the server's clock. See docs/entry-format.md.
-- store.py gives it `step`, MAGIC and HEADER_BYTES. ARGV[2] is the caller's token.
local key, token = KEYS[1], ARGV[2]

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
local ours = #header == HEADER_BYTES and string.find(header, '^' .. MAGIC .. '[\1\2][VN%-][LWEM%-]')
-- With no content it is version 1, so that processes of that version respect its lock.
if not ours then header = MAGIC .. '\1--' .. string.rep('\0', HEADER_BYTES - 6) end
local kind, lock = string.sub(header, 5, 5), string.sub(header, 6, 6)
local grace = to_number(string.sub(header, 11, 14))
local holder, deadline = string.sub(header, 15, 22), to_number(string.sub(header, 23, 30))
local loading = lock == 'L' or lock == 'W'
local held = loading and holder == token
-- A hash or a list under the key is somebody's data.
local foreign = key_type ~= 'string' and key_type ~= 'none'
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)

local function hold(state, ms)
  local pttl = redis.call('PTTL', key)
  -- The key must outlive its lock. The grace grows as much, so the value expires on time.
  local extend = kind ~= '-' and pttl >= 0 and pttl < ms
  if extend then grace = grace + ms - pttl end
  local changed = string.sub(header, 1, 5) .. state .. string.sub(header, 7, 10)
    .. to_bytes(grace, 4) .. token .. to_bytes(now + ms, 8)
  if kind == '-' then
    redis.call('SET', key, changed, 'PX', string.format('%d', ms))
  else
    redis.call('SETRANGE', key, 0, changed)
    if extend then redis.call('PEXPIRE', key, string.format('%d', ms)) end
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
  local marks, last, life = '', 0, tonumber(ARGV[3])
  local found = lock == 'M' and redis.call('GETRANGE', key, HEADER_BYTES, -1) or ''
  if life > 0 then marks, last = token .. to_bytes(now + life, 8), now + life end
  for at = 1, #found, 16 do
    local ends = to_number(string.sub(found, at + 8, at + 15))
    if ends > now and string.sub(found, at, at + 7) ~= token then
      marks, last = marks .. string.sub(found, at, at + 15), math.max(last, ends)
    end
  end
  -- First, because a full server lets a script go on once it has written.
  redis.call('DEL', key)
  if marks ~= '' then
    local none = string.rep('\0', 8)
    local alone = life > 0 and #marks == 16 and (ARGV[4] == '1' or lock == 'M' and holder == token)
    local marked = MAGIC .. '\1-M' .. none .. (alone and token or none) .. none .. marks
    redis.call('SET', key, marked, 'PX', string.format('%d', last - now))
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
  if lock ~= '-' and deadline > now then
    if ARGV[5] == '1' then
      if not loading then return {'failed', holder} end
      -- Refused when memory is full, and then the waiter only polls.
      if lock == 'L' and step ~= 'refresh' then redis.pcall('SETRANGE', key, 5, 'W') end
      return {'busy', holder}
    elseif loading then
      return {'granted', holder}
    end
  end
  -- Left in place under our token, it would have each waiter replace our value in turn.
  if step ~= 'refresh' and holder == ARGV[4] then
    kind, header = '-', MAGIC .. '\1-' .. string.sub(header, 6)
  end
  hold(lock == 'W' and 'W' or 'L', tonumber(ARGV[3]))
  return {'granted', token}
end

-- renew: lock ms.
if step == 'renew' then
  if held then hold(lock, tonumber(ARGV[3])) end
  return held and 1 or 0
end

-- commit, overwrite: channel, message, TTL ms or empty, entry. Only overwrite needs no lock.
if step == 'commit' or step == 'overwrite' then
  if foreign or lock == 'M' or not (held or step == 'overwrite') then return 0 end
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
  hold('E', tonumber(ARGV[5]))
elseif kind == '-' or step == 'discard' then
  redis.call('DEL', key)
else
  redis.call('SETRANGE', key, 5, '-')
end
wake_waiters()
return 1
