-- The string at KEYS[1], or nothing if it is longer than ARGV[1], so that a huge one is never sent.
if redis.call('STRLEN', KEYS[1]) > tonumber(ARGV[1]) then return false end
return redis.call('GET', KEYS[1]) or ''
