# Serves /users/ID from Rails' cache. Arguments: Redis's URL, the port, and Redis's timeout.
# /loads has the seconds that each load took.
require "active_support"
require "active_support/core_ext/numeric/time"
require "active_support/cache"
require "active_support/cache/redis_cache_store"
require "json"
require "webrick"

timeout = ARGV[2].to_f
cache = ActiveSupport::Cache::RedisCacheStore.new(
  url: ARGV[0], pool_size: 30, connect_timeout: timeout, read_timeout: timeout, write_timeout: timeout
)
cache.read("user:0") # threads that race to make the pool can end up sharing one connection
loads = []
server = WEBrick::HTTPServer.new(
  BindAddress: "127.0.0.1", Port: ARGV[1].to_i, AccessLog: [], Logger: WEBrick::Log.new(File::NULL)
)
server.mount_proc("/loads") { |_, response| response.body = loads.to_json }
server.mount_proc("/users") do |request, response|
  id = request.path.split("/").last.to_i
  user = cache.fetch("user:#{id}", expires_in: 600) do
    began = Time.now
    sleep 0.1
    loads << Time.now - began
    id < 1_000_000 ? { "id" => id } : nil
  end
  response.status = user ? 200 : 404
end
server.start
