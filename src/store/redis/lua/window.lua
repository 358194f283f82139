-- a: the window's end, b: its width, both in microseconds; c: its count, d: the last window's;
-- e: the least that has been left of it.

--: locals
strings = true

local function end_of_window(time, width, by_calendar)
  if by_calendar == 0 then return time - math.fmod(time, width) + width end
  local floor, DAY = math.floor, 86400000000
  local function start_of(year)
    return 365 * year + floor(year / 4) - floor(year / 100) + floor(year / 400)
  end
  local day = (time - math.fmod(time, DAY)) / DAY
  local of_era = (day + 719468) % 146097
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local month = floor((5 * (of_era - start_of(year)) + 2) / 153)
  local next = math.min(start_of(year + 1), start_of(year) + floor((153 * (month + 1) + 2) / 5))
  return (day + next - of_era) * DAY
end

--: layout
tag, layout, size = 0xF171, '<HdddddIId', 58

--: reset
a, b, c, d = 0, 0, 0, 0

--: advance
local width = span / 1000
if b ~= width then a = c + d == 0 and 0 or math.min(a, end_of_window(now - elapsed / 1000, width, calendar)) end
if now >= a then
  d = (kind == 4 and now < a + math.min(b, width)) and c or 0
  a, c, e = end_of_window(now, width, calendar), 0, width
elseif a - now > 2 * width then
  a = math.min(a, end_of_window(end_of_window(now, width, calendar), width, calendar))
end
b = width
if a - now < e then e = a - now end

--: wait
local left, room = a - now, burst - need
if room < c then
  wait = (kind == 3 and left or left + math.max(b - math.floor(room * b / c), 0)) * 1000
elseif d <= room - c then
  wait = 0
else
  local reach = math.floor((room - c) * b / d)
  wait = e <= reach and 0 or (left - reach) * 1000
end

--: spend
c, mark = c + cost, a
if c > 4294967295 then c = 4294967295 end

--: refund
if second == a then
  c = math.max(c - cost, 0)
elseif second + b == a then
  d = math.max(d - cost, 0)
end

--: busy
busy = ((kind == 4 and c > 0) and a + b - now or a - now) * 1000

--: snapshot
x, y, z = c, d, (a - now) * 1000
