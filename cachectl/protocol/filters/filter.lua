-- Every change to a filter. See docs/bloom-format.md.
-- KEYS: the live filter, its draft and its log; for upload, two scratch keys that never outlast
-- the call. commands.py gives it `step`, the magic bytes, HEADER_BYTES and the header's offsets.
local live, draft, log = KEYS[1], KEYS[2], KEYS[3]
local LOG_ENTRIES, FULL = 1000, 15

local function bytes(header, at, count) return string.sub(header, at + 1, at + count) end

local function number(header, at)
  local value = string.byte(header, at + 1)
  if value > 127 then value = value - 256 end
  for i = at + 2, at + 8 do value = value * 256 + string.byte(header, i) end
  return value
end

local function counts(header) return bytes(header, 0, 4) == COUNTING_MAGIC end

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
  local whole = #header == HEADER_BYTES and (bytes(header, 0, 4) == MAGIC or counts(header))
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

local function tail_of(key, header)
  local size = math.ceil(number(header, BITS) / (counts(header) and 2 or 8))
  return redis.call('GETRANGE', key, HEADER_BYTES + size, -1)
end

if step == 'read' then
  local reply = {now()}
  for _, key in ipairs({live, draft}) do
    local header, start = header_of(key)
    reply[#reply + 1] = header or start
    reply[#reply + 1] = header and tail_of(key, header) or ''
  end
  return reply
end

-- Grows with every change to a generation's bits, since deletes are taken off its rows.
local function version(header) return number(header, ADDED) - number(header, ROWS) end

-- For copies of the bits. Without the entry, as when an ACL refuses it, they read all of them again.
local function record(header, values, sign, offsets)
  local before = version(header)
  local entry = string.format('%.0f %s ', before, sign) .. table.concat(offsets, ' ')
  redis.pcall('ZADD', log, string.format('%.0f', before + values), entry)
  redis.pcall('ZREMRANGEBYRANK', log, 0, -LOG_ENTRIES - 1)
end

local function is_watched() return log and redis.call('TYPE', log)['ok'] == 'zset' end

-- Runs `operation` on each of these ARGV as an offset, and returns the answers.
local function each_field(key, first, last, operation, field, amount)
  local command, size, at = {'BITFIELD', key, 'OVERFLOW', 'SAT'}, amount and 4 or 3, 4
  for i = first, last do
    command[at + 1], command[at + 2], command[at + 3], command[at + 4] = operation, field, ARGV[i], amount
    at = at + size
  end
  return redis.call(unpack(command))
end

-- add: the two generations that the caller saw, how many offsets are for each, then the offsets.
-- A write would recreate an evicted key, so there is none unless both are as the caller saw them.
-- Returns each generation's count of adds.
if step == 'add' then
  local headers, first = {header_of(live) or false, header_of(draft) or false}, 6
  local totals = {}
  if not (is(headers[1], ARGV[2]) and is(headers[2], ARGV[3])) then return 0 end
  for place, header in ipairs(headers) do
    local count, added, raised = tonumber(ARGV[3 + place]), 0, {}
    if count > 0 then
      local hashes, counting = string.byte(header, HASHES + 1), counts(header)
      local answers = each_field(KEYS[place], first, first + count - 1,
        counting and 'INCRBY' or 'SET', counting and 'u4' or 'u1', '1')
      -- SET answers with the old value, and INCRBY with the new.
      local was_clear, watched = counting and 1 or 0, place == 1 and is_watched()
      for start = 1, count, hashes do
        local is_new = counting
        for i = start, start + hashes - 1 do
          if answers[i] == was_clear then
            is_new = true
            if not watched then break end
            raised[#raised + 1] = ARGV[first + i - 1]
          end
        end
        if is_new then added = added + 1 end
      end
      if watched and added > 0 then record(header, added, '+', raised) end
    end
    totals[place], first = header and number(header, ADDED) + added or 0, first + count
    if added > 0 then put(KEYS[place], ADDED, totals[place]) end
  end
  return totals
end

-- remove: the generation of a counting filter, then the offsets of values that it has counted.
if step == 'remove' then
  local header = header_of(live)
  if not (header and is(header, ARGV[2]) and counts(header)) or is_spoiled(header) then return 0 end
  local command, cleared, left = {'BITFIELD', live}, {}, {}
  for i, count in ipairs(each_field(live, 3, #ARGV, 'GET', 'u4')) do
    local offset = ARGV[i + 2]
    -- A full counter has lost count, so it stays.
    if count < FULL then
      count = (left[offset] or count) - 1
      if count < 0 then
        spoil(live, header, 2)
        return 0
      end
      left[offset] = count
      if count == 0 then cleared[#cleared + 1] = offset end
      for _, word in ipairs({'SET', 'u4', offset, count}) do command[#command + 1] = word end
    end
  end
  local values = (#ARGV - 2) / string.byte(header, HASHES + 1)
  redis.call(unpack(command))
  put(live, ROWS, number(header, ROWS) - values)
  if is_watched() then record(header, values, '-', cleared) end
  return 1
end

-- watch: a copy's generation and version, the most entries to return, and the log's TTL in ms.
-- Returns the time, the filter's header, tail and version, and the entries that the copy lacks.
if step == 'watch' then
  local header = header_of(live)
  if not header then return {now(), '', '', 0, {}} end
  local current, entries = version(header), {}
  local above = string.format('(%.0f', current)
  -- Entries from the future are another generation's.
  if is_watched() and redis.call('ZCOUNT', log, above, '+inf') > 0 then redis.call('DEL', log) end
  if not is_watched() then redis.call('ZADD', log, '-inf', '') end
  redis.call('PEXPIRE', log, ARGV[5])
  if is(header, ARGV[2]) then
    entries = redis.call('ZRANGEBYSCORE', log, '(' .. ARGV[3], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[4])
  end
  return {now(), header, tail_of(live, header), current, entries}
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
    redis.call('SET', KEYS[4], piece, 'PX', 1000)
    redis.call('SET', KEYS[5], redis.call('GETRANGE', draft, first, last), 'PX', 1000)
    redis.call('BITOP', 'OR', KEYS[4], KEYS[4], KEYS[5])
    piece = redis.call('GETRANGE', KEYS[4], 0, -1)
    redis.call('DEL', KEYS[4], KEYS[5])
  end
  redis.call('SETRANGE', draft, first, piece)
elseif step == 'exchange' then -- the offset and a piece of counters; the caller adds back the old
  local first = tonumber(ARGV[3])
  local old = redis.call('GETRANGE', draft, first, first + #ARGV[4] - 1)
  redis.call('SETRANGE', draft, first, ARGV[4])
  return old
elseif step == 'raise' then -- offsets of counters
  each_field(draft, 3, #ARGV, 'INCRBY', 'u4', '1')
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
  if log then redis.call('DEL', log) end
  if ARGV[4] == '0' then redis.call('PERSIST', live) else redis.call('PEXPIRE', live, ARGV[4]) end
end
return 1
