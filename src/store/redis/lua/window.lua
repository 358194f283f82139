-- Fixed and sliding windows: the Lua form of window.rs. key_state.lua calls it.
--
-- A window's own times and its width are microseconds. Other durations are nanoseconds. A window that follows a
-- calendar always has a ledger, so this file knows of none.

-- The counts are stored in 32 bits, and as doubles under another tag if they do not fit.
local TAG, LAYOUT, SIZE = 0xF171, '<HdddddI4I4d', 58
local WIDE_TAG, WIDE_LAYOUT, WIDE_SIZE = 0xF271, '<Hdddddddd', 66
local MAX_COUNT = 2 ^ 53

-- The window's end, its width (0 if it is new), its count, the count of the window before (always 0 if it is
-- fixed), and the least time that has been left of it, by which that is weighed.
local ends, width, count, last, nearest

local function busy_for(params)
  return (params.kind == 'sliding' and count > 0 and ends + width - now or ends - now) * 1000
end

-- Its fifth result is whether the window counts in another period than `params` would.
local function load(value, _, params)
  if not value then
    ends, width, count, last, nearest = 0, 0, 0, 0, 0
    return now, 0, 0
  end
  local size, length = SIZE, #value
  if length < size then
    return nil
  end
  local tag, stamp, blocked, expires
  tag, stamp, blocked, expires, ends, width, count, last, nearest = unpack_from(LAYOUT, value)
  if tag == WIDE_TAG and length >= WIDE_SIZE then
    tag, size, count, last, nearest = TAG, WIDE_SIZE, select(7, unpack_from(WIDE_LAYOUT, value))
  end
  return tag == TAG and stamp, blocked, expires, length > size and string.sub(value, size + 1),
    width ~= params.period / 1000 and count + last > 0 and busy_for(params) > 0
end

local function save(blocked, expires, trailer)
  local tag, layout = TAG, LAYOUT
  if count >= 2 ^ 32 or last >= 2 ^ 32 then
    tag, layout = WIDE_TAG, WIDE_LAYOUT
  end
  local value = pack(layout, tag, now, blocked, expires, ends, width, count, last, nearest)
  return trailer and value .. trailer or value
end

local function advance(params)
  if width ~= params.period / 1000 then
    -- Whatever still counted under the other period has gone to a ledger.
    ends, width, count, last, nearest = 0, params.period / 1000, 0, 0, 0
  end
  if now >= ends then
    last = params.kind == 'sliding' and now < ends + width and count or 0
    ends, count, nearest = now - math.fmod(now, width) + width, 0, width
  elseif ends - now > 2 * width then
    -- Time stepped far back. The count stands, but not until that day comes again.
    ends = now - math.fmod(now, width) + 2 * width
  end
  if ends - now < nearest then
    nearest = ends - now
  end
end

-- Makes the window a ledger's period.
local function show(its_end, its_width, its_count, its_last)
  ends, width, count, last, nearest = its_end, its_width, its_count, its_last, its_end - now
end

-- The most time that may be left of a window for a last count of `weighed` to weigh no more than `room`.
-- Weights are rounded down.
local function reach(room, weighed)
  return math.ceil((room + 1) * width / weighed) - 1
end

local function wait(params, need)
  local room = params.burst - need
  if room < 0 then
    if params.kind == 'fixed' then
      return (ends - now) * 1000
    end
    room = 0
  end
  if room < count then
    return (params.kind == 'fixed' and ends - now or ends - now + math.max(width - reach(room, count), 0)) * 1000
  end
  room = room - count
  if last <= room or nearest <= reach(room, last) then
    return 0
  end
  return math.max(ends - now - reach(room, last), 0) * 1000
end

-- The position is the window's end.
local function spend(cost)
  count = count + cost
  if count > MAX_COUNT then
    count = MAX_COUNT
  end
  return ends
end

local function usage()
  return count, last, (ends - now) * 1000
end

-- Gives the module the functions that no request needs.
local function add_amendments(Window)
  local min, max = math.min, math.max

  -- Replaces the count that a charge made `age` ago belongs to, if it is one of the two, with `change` of it.
  local function change_count(params, age, change)
    local time, start = now - math.floor(age / 1000), ends - width
    if time >= start or age == 0 then
      count = min(max(change(count), 0), MAX_COUNT)
    elseif params.kind == 'sliding' and time + width >= start then
      last = min(max(change(last), 0), MAX_COUNT)
    end
  end

  function Window.backdate(params, cost, age)
    change_count(params, age, function(counted) return counted + cost end)
  end

  function Window.uncharge(params, cost, age)
    Window.backdate(params, -cost, age)
  end

  function Window.raise(params, older_cost, older_age, cost, age)
    local before = count + last
    change_count(params, older_age, function(counted) return max(counted, older_cost) end)
    change_count(params, age, function(counted) return max(counted, cost) end)
    return count + last > before
  end

  -- A window that would still be running has only had its end moved.
  function Window.refund(_, cost, _, position)
    if position == ends or position > now then
      count = max(count - cost, 0)
    elseif position + width == ends then
      last = max(last - cost, 0)
    end
  end

  function Window.fields()
    return ends, width, count, last
  end

  function Window.reset(params)
    load(false)
    advance(params)
  end
end

return {
  load = load, save = save, advance = advance, show = show, wait = wait, spend = spend, busy_for = busy_for,
  usage = usage, add_amendments = add_amendments,
}
