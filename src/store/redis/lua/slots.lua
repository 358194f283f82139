-- An in-flight limit that nodes share: the Lua form of holders.rs. key_state.lua calls it.
--
-- The key is a sorted set. Its state has the score -1, and each holder's fencing number has the time at which its
-- slot expires. Numbers are passed as text, since some versions of Redis would write them in exponent form.

local format, max = string.format, math.max

local TAG, LAYOUT, SIZE = 0x5171, '<Hdddddd', 50

-- The stored state: the set's own time in microseconds, which never steps back; the highest fencing number so
-- far; and the slots held.
local time, fence, held
-- The key, its state as it was loaded, and when a slot that is taken now expires.
local key, loaded, expiry

local Slots = { writes_itself = true }

function Slots.load(_, name)
  local found = redis.pcall('ZRANGEBYSCORE', name, '-1', '-1')
  if found.err and not string.find(found.err, 'WRONGTYPE', 1, true) then error(found) end
  key, loaded = name, found[1]
  if not loaded then
    time, fence, held = 0, 0, 0
    return call('EXISTS', key) == 0 and now, 0, 0
  end
  if #loaded ~= SIZE then return nil end
  local tag, stamp, blocked, expires
  tag, stamp, blocked, expires, time, fence, held = unpack_from(LAYOUT, loaded)
  return tag == TAG and stamp, blocked, expires
end

function Slots.save(blocked, expires, _, ttl)
  local state = pack(LAYOUT, TAG, now, blocked, expires, time, fence, held)
  call('ZADD', key, '-1', state)
  if loaded and loaded ~= state then call('ZREM', key, loaded) end
  if ttl then call('EXPIRE', key, ttl) end
end

-- Returns whether any slot has expired, since the state must then be saved.
function Slots.advance(params, elapsed)
  time = time == 0 and now or time + elapsed / 1000
  expiry = format('%d', time + params.period / 1000)
  local expired = held > 0 and call('ZREMRANGEBYSCORE', key, '0', format('%d', time)) or 0
  held = held - expired
  return expired > 0
end

-- Nobody knows when a slot comes free, so a second stands for it.
function Slots.wait(params, need)
  return held + need <= params.burst and 0 or 1e9
end

local function hold(number)
  held, fence = held + call('ZADD', key, expiry, format('%d', number)), max(fence, number)
  return number
end

-- The position is a fencing number. It follows the clock, so that it still rises after the key has expired.
function Slots.spend()
  return hold(max(now, fence + 1))
end

function Slots.refund(_, _, _, position)
  held = held - call('ZREM', key, format('%d', position))
end

function Slots.renew(params, position, put_back)
  return (call('ZSCORE', key, format('%d', position)) or put_back and held < params.burst) and hold(position)
end

-- The key stays until the clock has passed its last fencing number, so that the next is higher.
function Slots.busy_for(params)
  return max(params.period, (fence - now) * 1000)
end

function Slots.usage()
  return held, fence, 0
end

-- Only its holder frees a slot, and only `renew` puts one back.
local function leave_alone() end
Slots.reset, Slots.backdate, Slots.raise, Slots.uncharge = leave_alone, leave_alone, leave_alone, leave_alone

return Slots
