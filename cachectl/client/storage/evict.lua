-- Evicts several keys at one instant, on a server that holds them all. evicting.py gives it MAGIC and
-- LOCK_OFFSET. ARGV[2] and ARGV[3] are a channel and a message, if anyone is to hear of it.
-- It answers with the places of the keys that hold a writer's mark, which it leaves.
local unmarked, marked, mark = {}, {}, '^' .. MAGIC .. '..M'
for place, key in ipairs(KEYS) do
  local head = redis.pcall('GETRANGE', key, 0, LOCK_OFFSET)
  if type(head) == 'string' and string.find(head, mark) then
    marked[#marked + 1] = place
  else
    unmarked[#unmarked + 1] = key
  end
end
if #unmarked > 0 then redis.call('DEL', unpack(unmarked)) end
if ARGV[2] and #marked == 0 then redis.call('PUBLISH', ARGV[2], ARGV[3]) end
return marked
