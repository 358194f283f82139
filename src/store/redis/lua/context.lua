-- What all of one call shares: its time, the string values of its keys, and how those are written. The script
-- starts with this file, so every other file may use its names.

local call, pack, unpack_from, keys = redis.call, struct.pack, struct.unpack, KEYS

-- Microseconds since the epoch. ARGV[2] is a manual clock's time.
local now = ARGV[2] and tonumber(ARGV[2]) or server_time()

-- The serial at which the node sent this call; see clock.rs.
local function serial()
  return (unpack_from('<d', ARGV[1], 5))
end

-- A TTL in seconds for a state that matters for `busy_for` nanoseconds, and the time until which that is sure to
-- last, since Redis may count it from a moment ago. Leaving a TTL alone makes a write much cheaper, so a key that is
-- in use gets up to an hour more than it needs.
local function new_ttl(busy_for, in_use)
  local seconds = busy_for / 1e9 + 1.01
  seconds = seconds - seconds % 1
  if in_use then seconds = seconds + (seconds < 1200 and 3 * seconds or 3600) end
  -- Under a manual clock, real time says nothing of when a key may expire, so each gets an hour more.
  return string.format('%d', ARGV[2] and seconds + 3600 or seconds), now + (seconds - 0.01) * 1e6
end

-- By index in KEYS. MGET gives false for a missing key, and for one of another type. `unpack` takes fewer than
-- 8,000 values, so any keys past 7,000 are read one by one.
local values = call('MGET', unpack(keys, 1, #keys < 7000 and #keys or 7000))
for index = 7001, #keys do values[index] = call('MGET', keys[index])[1] end

-- Writes `value`, with a TTL in seconds if one is given. Without one, the key must have a value of the same
-- length. Returns false, with nothing written, if the key is of another type.
local function write(index, value, ttl)
  if not ttl then
    call('SETRANGE', keys[index], '0', value)
  elseif values[index] then
    call('SET', keys[index], value, 'EX', ttl)
  elseif not call('SET', keys[index], value, 'EX', ttl, 'NX') then
    return false
  end
  values[index] = value
  return true
end

-- An algorithm's module, with the functions that no request needs.
local function amendable(algorithm)
  if not algorithm.refund then
    algorithm:add_amendments()
  end
  return algorithm
end
