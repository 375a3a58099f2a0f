-- The commands that must tell a value from a load lock or a mark. values.py gives it `step`, MAGIC.
local key = KEYS[1]
local head = redis.call('GETRANGE', key, 0, #MAGIC - 1)
local present = head ~= '' and head ~= MAGIC

-- add: the value, and its life in ms: empty for no end.
if step == 'add' then
  if present then return 0 end
  if ARGV[3] == '' then
    redis.call('SET', key, ARGV[2])
  elseif ARGV[3] ~= '0' then
    redis.call('SET', key, ARGV[2], 'PX', ARGV[3])
  end
  return 1
end

-- remove: a load lock goes too, which refuses that load's value. A writer's mark stays.
if step == 'remove' then
  if present or redis.call('GETRANGE', key, LOCK_OFFSET, LOCK_OFFSET) ~= 'M' then
    redis.call('DEL', key)
  end
  return present and 1 or 0
end

if not present then return false end
-- incr: the amount. Lua's numbers would round the sum.
if step == 'incr' then
  redis.call('INCRBY', key, ARGV[2])
  return redis.call('GET', key)
end

-- touch: the life.
if ARGV[2] == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ARGV[2]) end
return 1
