-- The commands that must tell a value from a load lock or a mark. plain.py gives it `step`, MAGIC.
local key = KEYS[1]
local key_type = redis.call('TYPE', key)['ok']
local head = key_type == 'string' and redis.call('GETRANGE', key, 0, LOCK_OFFSET) or ''
local is_entry = string.sub(head, 1, #MAGIC) == MAGIC
local present = key_type ~= 'none' and not is_entry

-- add: the value, and its life in ms: empty for no end. It answers 1, or with what is in its way.
if step == 'add' then
  if present then return key_type == 'string' and redis.call('GET', key) or 0 end
  if ARGV[3] == '' then
    redis.call('SET', key, ARGV[2])
  elseif ARGV[3] ~= '0' then
    redis.call('SET', key, ARGV[2], 'PX', ARGV[3])
  end
  return 1
end

-- remove: a load lock goes too, which refuses that load's value. A writer's mark stays.
-- It answers with the value's first bytes.
if step == 'remove' then
  if not (is_entry and string.sub(head, -1) == 'M') then redis.call('DEL', key) end
  return present and head
end

if not present or key_type ~= 'string' then return false end
-- purge: the bytes that could not be read. A value that has replaced them stays.
if step == 'purge' then return redis.call('GET', key) == ARGV[2] and redis.call('DEL', key) end

-- incr: the amount. Lua's numbers would round the sum.
if step == 'incr' then
  redis.call('INCRBY', key, ARGV[2])
  return redis.call('GET', key)
end

-- touch: the life.
if ARGV[2] == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ARGV[2]) end
return 1
