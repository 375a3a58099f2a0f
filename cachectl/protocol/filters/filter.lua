-- Every change to a filter. See docs/bloom-format.md.
-- KEYS: the live filter and its draft; for upload, two scratch keys that never outlast the call.
-- commands.py gives it `step`, MAGIC, HEADER_BYTES and the header's offsets.
local live, draft = KEYS[1], KEYS[2]

local function bytes(header, at, count) return string.sub(header, at + 1, at + count) end

local function number(header, at)
  local value = 0
  for i = at + 1, at + 8 do value = value * 256 + string.byte(header, i) end
  return value
end

local function put(key, at, value)
  redis.call('BITFIELD', key, 'SET', 'i64', at * 8, string.format('%.0f', value))
end

local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

-- The header of a whole filter; otherwise nil, and what the key starts with.
local function header_of(key)
  local key_type = redis.call('TYPE', key)['ok']
  if key_type ~= 'string' then return nil, key_type == 'none' and '' or '?' end
  local header = redis.call('GETRANGE', key, 0, HEADER_BYTES - 1)
  local whole = #header == HEADER_BYTES and bytes(header, 0, 4) == MAGIC
    and redis.call('STRLEN', key) == number(header, LENGTH)
  if whole then return header end
  return nil, bytes(header, 0, 4) .. '?'
end

local function is(header, generation)
  return (header and bytes(header, GENERATION, 8) or '') == generation
end

local function is_spoiled(header) return bytes(header, SPOILED, 1) ~= '\0' end

local function spoil(key, header, reason)
  if is_spoiled(header) then return end
  redis.call('SETRANGE', key, SPOILED, string.char(reason))
  put(key, LEASE, 0)
end

if step == 'read' then
  local reply = {now()}
  for _, key in ipairs({live, draft}) do
    local header, start = header_of(key)
    local tail_at = header and HEADER_BYTES + math.ceil(number(header, BITS) / 8)
    reply[#reply + 1] = header or start
    reply[#reply + 1] = header and redis.call('GETRANGE', key, tail_at, -1) or ''
  end
  return reply
end

-- add: the two generations that the caller saw, how many offsets are for each, then the offsets.
-- A write would recreate an evicted key, so there is none unless both are as the caller saw them.
-- Returns each generation's count of adds.
if step == 'add' then
  local headers, first = {header_of(live) or false, header_of(draft) or false}, 6
  local totals = {}
  if not (is(headers[1], ARGV[2]) and is(headers[2], ARGV[3])) then return 0 end
  for place, header in ipairs(headers) do
    local count, added = tonumber(ARGV[3 + place]), 0
    if count > 0 then
      local hashes, command = string.byte(header, HASHES + 1), {'BITFIELD', KEYS[place]}
      for i = 1, hashes do
        command[4 * i - 1], command[4 * i], command[4 * i + 2] = 'SET', 'u1', '1'
      end
      for start = first, first + count - 1, hashes do
        for i = 1, hashes do command[4 * i + 1] = ARGV[start + i - 1] end
        if math.min(unpack(redis.call(unpack(command)))) == 0 then added = added + 1 end
      end
    end
    totals[place], first = header and number(header, ADDED) + added or 0, first + count
    if added > 0 then put(KEYS[place], ADDED, totals[place]) end
  end
  return totals
end

-- advance: the follower's capture (only its first 4 bytes, if it has not looked at the table), the
-- batches that Postgres knows of, 1 to count another, and the end of a new lease or 0.
-- Returns the new count.
if step == 'advance' then
  local capture, known, lease = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[5])
  local owned, batches = {}, known
  for _, key in ipairs({live, draft}) do
    local header = header_of(key)
    if header and bytes(header, CAPTURE, 4) == bytes(capture, 0, 4) then
      owned[key], batches = header, math.max(batches, number(header, BATCHES))
    end
  end
  -- Counted on from Redis, so that a batch which is done again gets a number of its own.
  batches = ARGV[4] == '1' and batches + 1 or known
  for _, key in ipairs({live, draft}) do
    local header = owned[key]
    if header and number(header, BATCHES) < known then
      spoil(key, header, 1)
    elseif header and #capture > 4 and bytes(header, CAPTURE, 16) ~= capture then
      spoil(key, header, 2)
    elseif header and not is_spoiled(header) then
      if ARGV[4] == '1' then put(key, BATCHES, batches) end
      if key == live and lease > 0 then put(key, LEASE, lease) end
    end
  end
  return batches
end

-- disown: the first bytes of the capture of a follower that is being uninstalled.
if step == 'disown' then
  for _, key in ipairs({live, draft}) do
    local header = header_of(key)
    if header and bytes(header, CAPTURE, 4) == ARGV[2] then
      put(key, LEASE, 0)
      redis.call('SETRANGE', key, CAPTURE, string.rep('\0', 16))
    end
  end
  return 1
end

-- spoil: the reason.
if step == 'spoil' then
  for _, key in ipairs({live, draft}) do
    local header = header_of(key)
    if header then spoil(key, header, tonumber(ARGV[2])) end
  end
  return 1
end

-- declare: an application adds every new id.
if step == 'declare' then
  if header_of(live) then put(live, DECLARED_AT, now()) end
  return 1
end

-- vacate: the TTL in ms under which a draft's builder counts as dead. Returns 1 if none is left.
if step == 'vacate' then
  if redis.call('PTTL', draft) >= tonumber(ARGV[2]) then return 0 end
  redis.call('DEL', draft)
  return 1
end

-- begin: the header, the tail, the TTL in ms.
if step == 'begin' then
  if redis.call('TYPE', draft)['ok'] ~= 'none' then return 0 end
  redis.call('SETRANGE', draft, number(ARGV[2], LENGTH) - #ARGV[3], ARGV[3])
  redis.call('PEXPIRE', draft, ARGV[4])
  redis.call('SETRANGE', draft, 0, ARGV[2])
  return 1
end

-- The rest are a builder's, and need its draft to stand: ARGV[2] is that generation.
local header = header_of(draft)
if not header or not is(header, ARGV[2]) then return 0 end

if step == 'keep' then -- the TTL in ms
  redis.call('PEXPIRE', draft, ARGV[3])
elseif step == 'abandon' then
  redis.call('DEL', draft)
elseif step == 'upload' then -- the offset and the piece, which must not wipe out bits added since
  local first, piece = tonumber(ARGV[3]), ARGV[4]
  local last = first + #piece - 1
  if redis.call('BITCOUNT', draft, first, last) > 0 then
    redis.call('SET', KEYS[3], piece, 'PX', 1000)
    redis.call('SET', KEYS[4], redis.call('GETRANGE', draft, first, last), 'PX', 1000)
    redis.call('BITOP', 'OR', KEYS[3], KEYS[3], KEYS[4])
    piece = redis.call('GETRANGE', KEYS[3], 0, -1)
    redis.call('DEL', KEYS[3], KEYS[4])
  end
  redis.call('SETRANGE', draft, first, piece)
elseif step == 'swap' then -- the rows, and the filter's TTL in ms or 0
  if is_spoiled(header) then return 0 end
  local old, time = header_of(live), now()
  put(draft, ROWS, tonumber(ARGV[3]))
  put(draft, BUILT_AT, math.max(time, old and number(old, BUILT_AT) + 1 or 0))
  if old then
    put(draft, DECLARED_AT, number(old, DECLARED_AT))
    -- The scan and the adds since hold every row that the old lease vouched for.
    if bytes(old, CAPTURE, 16) == bytes(header, CAPTURE, 16) and number(old, LEASE) > time then
      put(draft, LEASE, number(old, LEASE))
    end
  end
  redis.call('RENAME', draft, live)
  if ARGV[4] == '0' then redis.call('PERSIST', live) else redis.call('PEXPIRE', live, ARGV[4]) end
end
return 1
