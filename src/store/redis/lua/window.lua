-- a: the window's end, b: its width, both in microseconds; c: its count, d: the last window's;
-- e: the least that has been left of it.
do
  local DAY = 86400000000

  local function start_of(year)
    return 365 * year + floor(year / 4) - floor(year / 100) + floor(year / 400)
  end

  local function end_of_window(time)
    if calendar == 0 then return time - math.fmod(time, span / 1000) + span / 1000 end
    local day = (time - math.fmod(time, DAY)) / DAY
    local of_era = (day + 719468) % 146097
    local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
    local month = floor((5 * (of_era - start_of(year)) + 2) / 153)
    local next = min(start_of(year + 1), start_of(year) + floor((153 * (month + 1) + 2) / 5))
    return (day + next - of_era) * DAY
  end

  meters[3] = {
    tag = 0xF171, format = '<I2ddddI4I4d', size = 50,

    advance = function(elapsed)
      local width = span / 1000
      if b ~= width then a = c + d == 0 and 0 or min(a, end_of_window(now - elapsed / 1000)) end
      if now >= a then
        d = (kind == 4 and now < a + min(b, width)) and c or 0
        a, c, e = end_of_window(now), 0, width
      elseif a - now > 2 * width then
        a = min(a, end_of_window(end_of_window(now)))
      end
      b = width
      if a - now < e then e = a - now end
    end,

    wait = function(need)
      local left, room = a - now, burst - need
      if room >= c then
        if d <= room - c then return 0 end
        local reach = floor((room - c) * b / d)
        return e <= reach and 0 or (left - reach) * 1000
      end
      if kind == 3 then return left * 1000 end
      return (left + max(b - floor(room * b / c), 0)) * 1000
    end,

    spend = function(cost)
      c = c + cost
      if c > 4294967295 then c = 4294967295 end
      return a
    end,

    finish = function()
      local left = (a - now) * 1000
      return (kind == 4 and c > 0) and left + b * 1000 or left, c, d, left
    end,

    refund = function(cost, _, mark)
      if mark == a then
        c = max(c - cost, 0)
      elseif mark + b == a then
        d = max(d - cost, 0)
      end
    end,
  }
  meters[4] = meters[3]
end
