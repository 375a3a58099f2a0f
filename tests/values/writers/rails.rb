# Arguments: Redis's URL, Postgres's URL.
require "active_record"
require "active_support/cache"
require "active_support/cache/redis_cache_store"
require "active_support/time"

Time.zone = "Europe/Berlin"
ActiveRecord::Base.establish_connection(ARGV[1])
ActiveRecord::Base.time_zone_aware_attributes = true
ActiveRecord::Base.cache_versioning = true
class Product < ActiveRecord::Base; end
class LaterProduct < Product
  def marshal_dump = [attribute_names.to_h { |name| [name, @attributes[name].value_for_database] }, false]
end
cache = ActiveSupport::Cache::RedisCacheStore.new(url: ARGV[0], expires_in: 3600)
redis = Redis.new(url: ARGV[0])

Product.order(:id).each do |product|
  id = product.id
  cache.write("rails-model:#{id}", Product.find(id), compress: false)
  cache.write("rails-model-compressed:#{id}", Product.find(id))
  cache.write("rails-model-versioned:#{id}", product, version: product.cache_version)
  cache.write("rails-attributes:#{id}", product.attributes)
  cache.write("rails-indifferent:#{id}", product.attributes.with_indifferent_access)
  cache.write("rails-struct:#{id}", OpenStruct.new(product.attributes))
  cache.write("rails-json:#{id}", product.to_json)
  cache.write("rails.name:#{id}", product.name)
  cache.write("rails.stock:#{id}", product.stock)
  cache.write("rails.list:#{id}", Product.all.load)

  # Debian has no later Rails, so its entries are laid out here as its source lays them out.
  expiry = Time.now.to_f + 3600
  members = Marshal.dump([product.attributes, expiry])
  redis.set("rails-7.0:#{id}", "\0".b + members)
  redis.set("rails-7.0-compressed:#{id}", "\1".b + Zlib::Deflate.deflate(members))
  header = ->(type, version) { [0, 0x11, type, expiry, version&.size || -1, version].pack("CCCEl<a*") }
  model = Marshal.dump(LaterProduct.find(id))
  redis.set("rails-7.1-model:#{id}", header.(1, product.cache_version) + model)
  packed = Zlib::Deflate.deflate(Marshal.dump(product.attributes))
  redis.set("rails-7.1-compressed:#{id}", header.(0x81, nil) + packed)
  redis.set("rails-7.1.name:#{id}", header.(2, nil) + product.name.b)
end
