-- a: the debt in ticks, b: the interval that it is counted in, c: the chill.

--: locals
-- The burst as warm-up has it now, and the debt up to which what is needed is there.
local room, slack
strings = true

--: layout
tag, layout, size = 0xB171, '<Hdddddd', 50
room = kind == 2 and 1 or burst
slack = room > need and (room - need) * span or 0

--: reset
a, b, c = 0, 0, 0

--: advance
local ticks, old, grown = elapsed * 16, b
b = span
if warm_up ~= 0 then
  local before = math.min(c, warm_up)
  if old == 0 then
    c = warm_up
  elseif ticks > a + old * 10 then
    c = math.min(before + elapsed, warm_up)
  else
    c = math.max(before - math.floor(math.min(ticks, a + old) / 16), 0)
  end
  if c > 0 then b = math.floor(span * 3 / (1 + 2 * (1 - c / warm_up))) end
  room = math.max(math.ceil(burst * (1 - c / warm_up)), 1)
  grown = math.max(room - math.max(math.ceil(burst * (1 - before / warm_up)), 1), 0)
  slack = math.max(room - need, 0) * b
else
  c = 0
end
if old == b or a == 0 then
  a = a - ticks
elseif b < old then
  a = math.min(math.floor(a / old * b), 2 ^ 62) - ticks
else
  a = math.min(math.floor(math.max(a - ticks, 0) / old * b), 2 ^ 62)
end
if a < 0 then a = 0 end
if grown then a = math.min(a + b * grown, 2 ^ 62) end

--: wait
wait = a > slack and math.ceil((a - slack) / 16) or 0

--: spend
a = a + b * cost
if a > 2 ^ 62 then a = 2 ^ 62 end
mark = a

--: refund
local age, capacity = math.max(now - first, 0) * 16000, b * room
local ahead_of_others = a > capacity and a > second - age
if age < math.max(capacity, second) and not ahead_of_others then a = math.max(a - b * cost, 0) end

--: lease
if blocked == 0 then
  local start = math.max(a, first * 16)
  granted = math.min(math.floor(math.max(b * room - start, 0) / b), cost)
  granted = granted - granted % math.max(need, 1)
  if granted > 0 then a = start + b * granted end
end

--: busy
busy = a / 16
if warm_up ~= 0 then busy = math.max(warm_up, busy + b) end

--: snapshot
x, y, z = a, b, c
