-- A node's heartbeat. KEYS[1]: the set of nodes. ARGV[1]: this node. Returns how many are alive.
-- It writes first, so it also fails where Redis would refuse a charge.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZADD', KEYS[1], string.format('%.0f', now), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%.0f', now - 3500))
redis.call('ZREMRANGEBYSCORE', KEYS[1], string.format('%.0f', now + 3500), '+inf')
redis.call('PEXPIRE', KEYS[1], '10000')
return redis.call('ZCARD', KEYS[1])
