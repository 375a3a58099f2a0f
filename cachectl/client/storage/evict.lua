-- Evicts several keys at one instant, on a server that holds them all. evicting.py gives it MAGIC and
-- LOCK_OFFSET. ARGV[2] and ARGV[3] are a channel and a message, if anyone is to hear of it.
-- It answers with the places of the keys that hold a writer's mark, which it leaves.
local unmarked, marked, count = {}, {}, 0
local call, at = redis.pcall, tostring(LOCK_OFFSET) -- Redis would spell a number anew for each call
for place = 1, #KEYS do
  local key = KEYS[place]
  if call('GETRANGE', key, at, at) == 'M' and call('GETRANGE', key, 0, #MAGIC - 1) == MAGIC then
    marked[#marked + 1] = place
  else
    count = count + 1
    unmarked[count] = key
  end
end
if count > 0 then redis.call('DEL', unpack(unmarked)) end
if ARGV[2] and #marked == 0 then redis.call('PUBLISH', ARGV[2], ARGV[3]) end
return marked
