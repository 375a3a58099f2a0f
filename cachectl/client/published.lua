-- Lists a process in the index of running clients, and drops those that went silent.
-- ARGV: the step, the process's key, its lifetime in ms.
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
redis.call('ZADD', KEYS[1], string.format('%d', now + ARGV[3]), ARGV[2])
local silent = redis.call('ZRANGEBYSCORE', KEYS[1], 0, string.format('%d', now), 'LIMIT', 0, 100)
for _, member in ipairs(silent) do redis.call('ZREM', KEYS[1], member) end
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[3]) then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
return 1
