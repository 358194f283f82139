-- A node's heartbeat, after clock.lua. Returns how many nodes are alive.
-- KEYS[1]: a sorted set of nodes, scored by their latest heartbeat in milliseconds. ARGV[1]: this node.
local beat_ms, alive_ms = math.floor(now / 1000), 30000
redis.call('ZADD', KEYS[1], string.format('%.0f', beat_ms), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%.0f', beat_ms - alive_ms))
-- A heartbeat in the future was made before the server's clock stepped back.
redis.call('ZREMRANGEBYSCORE', KEYS[1], string.format('%.0f', beat_ms + alive_ms), '+inf')
redis.call('PEXPIRE', KEYS[1], '30000')
return redis.call('ZCARD', KEYS[1])
