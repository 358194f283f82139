-- a: debt in ticks, b: the interval that it is counted in, c: chill.
do
  local MAX_DEBT = 2 ^ 62

  local function burst_at(chill)
    if kind == 2 then return 1 end
    if chill == 0 then return burst end
    return max(ceil(burst * (1 - chill / warm_up)), 1)
  end

  local function owe(tokens)
    a = a + b * tokens
    if a > MAX_DEBT then a = MAX_DEBT end
    return a
  end

  meters[1] = {
    tag = 0xB171, format = '<I2ddddd', size = 42, spend = owe,

    advance = function(elapsed)
      local ticks, old, before = elapsed * 16, b, c
      b, c = span, 0
      if warm_up > 0 then
        before = min(before, warm_up)
        if old == 0 then
          c = warm_up
        elseif ticks > a + old * 10 then
          c = min(before + elapsed, warm_up)
        else
          c = max(before - floor(min(ticks, a + old) / 16), 0)
        end
        if c > 0 then b = floor(span * 3 / (1 + 2 * (1 - c / warm_up))) end
      end
      if old == b or a == 0 then
        a = a - ticks
      elseif b < old then
        a = min(floor(a / old * b), MAX_DEBT) - ticks
      else
        a = min(floor(max(a - ticks, 0) / old * b), MAX_DEBT)
      end
      if a < 0 then a = 0 end
      if warm_up > 0 then owe(max(burst_at(c) - burst_at(before), 0)) end
    end,

    wait = function(need)
      local spare = burst_at(c) - need
      local over = spare > 0 and a - spare * b or a
      return over > 0 and ceil(over / 16) or 0
    end,

    finish = function()
      local busy = a / 16
      if warm_up > 0 then busy = max(warm_up, busy + b) end
      return busy, a, b, c
    end,

    refund = function(cost, at, mark)
      local age, capacity = max(now - at, 0) * 16000, b * burst_at(c)
      local ahead_of_others = a > capacity and a > mark - age
      if age < max(capacity, mark) and not ahead_of_others then a = max(a - b * cost, 0) end
    end,

    lease = function(want, unit, life)
      local start = max(a, life * 16)
      local granted = min(floor(max(b * burst_at(c) - start, 0) / b), want)
      granted = granted - granted % max(unit, 1)
      if granted > 0 then
        a = start
        owe(granted)
      end
      return granted
    end,
  }
  meters[2] = meters[1]
end
