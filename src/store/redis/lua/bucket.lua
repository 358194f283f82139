-- The token bucket, the leaky bucket and warm-up: the Lua form of bucket.rs. key_state.lua calls it.

local TAG, LAYOUT, SIZE = 0xB171, '<Hdddddd', 50
local TICKS_PER_NANO, MAX_DEBT = 16, 2 ^ 62

-- The stored state: the ticks until the bucket is full, the ticks between two tokens that those are counted
-- in (0 in a new bucket), and the nanoseconds of demand that are still needed to warm up.
local debt, interval, warm_up_left
-- The tokens that the bucket holds when it is full, as warm as it is now.
local burst

local function load(value)
  if not value then
    debt, interval, warm_up_left = 0, 0, 0
    return now, 0, 0
  end
  local size = #value
  if size < SIZE then return nil end
  local tag, stamp, blocked, expires
  tag, stamp, blocked, expires, debt, interval, warm_up_left = unpack_from(LAYOUT, value)
  return tag == TAG and stamp, blocked, expires, size > SIZE and string.sub(value, SIZE + 1)
end

local function save(blocked, expires, trailer)
  local value = pack(LAYOUT, TAG, now, blocked, expires, debt, interval, warm_up_left)
  return trailer and value .. trailer or value
end

-- A bucket that has stood full for this many intervals is idle, and cools.
local IDLE_INTERVALS = 10

local function advance(params, elapsed, keeps_longer)
  local ticks, new_interval, warm_up, grown = elapsed * TICKS_PER_NANO, params.interval, params.warm_up, 0
  if warm_up == 0 then
    warm_up_left, burst = 0, params.kind == 'leaky' and 1 or params.burst
    if keeps_longer and interval > new_interval and debt > ticks then new_interval = interval end
  else
    local before = math.min(warm_up_left, warm_up)
    if interval == 0 then
      warm_up_left = warm_up
    elseif ticks > debt + interval * IDLE_INTERVALS then
      warm_up_left = math.min(before + elapsed, warm_up)
    else
      warm_up_left = math.max(before - math.floor(math.min(ticks, debt + interval) / TICKS_PER_NANO), 0)
    end
    local warmth = 1 - warm_up_left / warm_up
    if warm_up_left > 0 then new_interval = math.floor(params.interval * 3 / (1 + 2 * warmth)) end
    burst = math.max(math.ceil(params.burst * warmth), 1)
    grown = burst - math.max(math.ceil(params.burst * (1 - before / warm_up)), 1)
  end

  -- The time passes at the faster of the old and the new rate.
  if interval == new_interval or debt == 0 then
    debt = debt - ticks
  elseif new_interval < interval then
    debt = math.min(math.floor(debt / interval * new_interval), MAX_DEBT) - ticks
  else
    debt = math.min(math.floor(math.max(debt - ticks, 0) / interval * new_interval), MAX_DEBT)
  end
  interval = new_interval
  if debt < 0 then debt = 0 end
  -- The burst grows empty, or it would add to the rate while the bucket warms.
  if grown > 0 then debt = math.min(debt + interval * grown, MAX_DEBT) end
end

local function wait(_, need)
  local excess = need < burst and debt - (burst - need) * interval or debt
  return excess > 0 and math.ceil(excess / TICKS_PER_NANO) or 0
end

-- The position is the debt, and so tells when this charge will have drained.
local function spend(cost)
  debt = debt + interval * cost
  if debt > MAX_DEBT then debt = MAX_DEBT end
  return debt
end

local function busy_for(params)
  if params.warm_up == 0 then return debt / TICKS_PER_NANO end
  return math.max(params.warm_up, (debt + interval * IDLE_INTERVALS) / TICKS_PER_NANO)
end

local function usage()
  return debt, interval, warm_up_left
end

-- Gives the module the functions that no request needs.
local function add_amendments(Bucket)
  local floor, min, max = math.floor, math.min, math.max

  function Bucket.refund(params, cost, age, position)
    local ticks, capacity = age * TICKS_PER_NANO, interval * burst
    -- Once the bucket has moved to a slower quota, a charge that has drained is no part of its debt.
    local slowed = params.warm_up == 0 and interval > params.interval
    -- A charge that a grant paid has no position, but stands in for one whose refund went to the grant.
    local lapsed = ticks >= max(slowed and params.interval * cost or capacity, position)
    -- Those queued behind a waiter keep their turns, so its gap cannot be handed out again.
    local queued = params.kind == 'leaky' or position > capacity
    local ahead_of_others = queued and debt > max(capacity, position - ticks)
    if not lapsed and not ahead_of_others then debt = max(debt - interval * cost, 0) end
  end

  function Bucket.backdate(_, cost, age)
    debt = min(debt + max(interval * cost - age * TICKS_PER_NANO, 0), MAX_DEBT)
  end

  -- A charge's age stands for what its whole debt has drained, so it is not taken off each part that a merge adds.
  function Bucket.backdate_up_to(_, _, _, cost, age, most)
    debt = min(debt + min(max(interval * cost - age * TICKS_PER_NANO, 0), interval * most), MAX_DEBT)
  end

  -- Less than half a token is rounding.
  function Bucket.raise(_, _, _, cost, age)
    local known = min(interval * cost - age * TICKS_PER_NANO, MAX_DEBT)
    local is_lower = known > debt + interval / 2
    debt = is_lower and known or debt
    return is_lower
  end

  function Bucket.counted_after(elapsed)
    return min(math.ceil(max(debt - elapsed * TICKS_PER_NANO, 0) / max(interval, 1)), 2 ^ 53)
  end

  function Bucket.uncharge(params, cost, age)
    if age * TICKS_PER_NANO < params.interval * max(cost, params.burst) then debt = max(debt - interval * cost, 0) end
  end

  -- Charges the tokens as if they were spent at the end of their life, the latest they can be.
  function Bucket.lease(want, unit, life)
    local start = max(debt, life * TICKS_PER_NANO)
    local granted = min(floor(max(interval * burst - start, 0) / interval), want)
    granted = granted - granted % unit
    if granted > 0 then debt = start + interval * granted end
    return granted
  end

  function Bucket.reset(params)
    debt, interval, warm_up_left = 0, 0, 0
    advance(params, 0)
  end
end

return {
  load = load, save = save, advance = advance, wait = wait, spend = spend, busy_for = busy_for, usage = usage,
  add_amendments = add_amendments,
}
