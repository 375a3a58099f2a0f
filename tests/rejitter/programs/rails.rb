# Writes 300 entries with one deadline, reloads those that miss until just before it, and then
# counts the hits just after it. Arguments: Redis's URL, the Unix time, and any race_condition_ttl.
require "active_support"
require "active_support/core_ext/numeric/time"
require "active_support/cache"
require "active_support/cache/redis_cache_store"

$stdout.sync = true
cache = ActiveSupport::Cache::RedisCacheStore.new(url: ARGV[0], race_condition_ttl: ARGV[2]&.to_i)
left = -> { ARGV[1].to_f - Time.now.to_f }
keys = Array.new(300) { |id| "rails:#{id}" }
keys.each { |key| cache.write(key, { "key" => key }, expires_in: left.()) }
puts "written"
while left.() > 1
  sleep 0.5
  keys.each { |key| cache.fetch(key, expires_in: 3600) { { "key" => key } } if left.().between?(1, 8) }
end
sleep [left.() + 1, 0].max
puts cache.read_multi(*keys).size
