-- A list: the state, then one element for each charge, oldest first.
-- a: the log's own time, b: its period, d: the newest entry's time, all in microseconds; c: the total.
do
  local ENTRY = '<dI4'
  -- The list's first elements as they were loaded, whether there were any, and the oldest live time.
  local head, exists, oldest

  -- Calls `visit` on entries from the oldest until it returns true. Returns how many it passed.
  local function walk(visit)
    local passed, chunk, from = 0, head or {}, 2
    while true do
      for index = from, #chunk do
        if visit(unpack_from(ENTRY, chunk[index])) then return passed end
        passed = passed + 1
      end
      chunk, from = call('LRANGE', key, digits(passed + 1), digits(min(2 * passed, passed + 500) + 8)), 1
      if #chunk == 0 then return passed end
    end
  end

  local function clear()
    call('DEL', key)
    head, exists, oldest, c, d = nil, false, nil, 0, 0
  end

  local function until_gone(time)
    return time and max(time + b - a, 0) * 1000 or 0
  end

  meters[5] = {
    tag = 0x1171, format = '<I2dddddd', size = 50,

    load = function()
      head, oldest = try('LRANGE', key, '0', '2'), nil
      exists = head and head[1]
      return head and (head[1] or false)
    end,

    save = function(value, ttl)
      if exists then call('LSET', key, '0', value) else call('LPUSH', key, value) end
      call('EXPIRE', key, ttl)
    end,

    advance = function(elapsed)
      a = b == 0 and now or a + elapsed / 1000
      local horizon = a - min(b, span / 1000)
      b = span / 1000
      if c == 0 then return end
      if d <= horizon then return clear() end
      local gone = walk(function(time, cost)
        if time > horizon then
          oldest = time
          return true
        end
        c = c - cost
      end)
      if gone > 0 then
        -- The last entry to go stays as the place for the state.
        call('LTRIM', key, digits(gone), '-1')
        head = nil
      end
    end,

    wait = function(need)
      local queued = d > a and (d - a) * 1000 or 0
      local excess, enough = c + need - burst, d
      if excess <= 0 then return queued end
      if excess < c then
        walk(function(time, cost)
          excess, enough = excess - cost, time
          return excess <= 0
        end)
      end
      return max(until_gone(enough), queued)
    end,

    spend = function(cost, delay)
      local time = max(d, a + delay / 1000)
      if cost == 0 or (c >= 200000 and call('LLEN', key) > 200000) then return time end
      if exists then
        call('RPUSH', key, pack(ENTRY, time, cost))
      else
        exists = call('RPUSH', key, '', pack(ENTRY, time, cost))
      end
      c, d, oldest = c + cost, time, oldest or time
      return time
    end,

    finish = function()
      local newest = c > 0 and until_gone(d) or 0
      return newest, c, until_gone(oldest), newest
    end,

    refund = function(cost, _, mark)
      if c == 0 or call('LREM', key, '-1', pack(ENTRY, mark, cost)) == 0 then return end
      c = c - cost
      if c == 0 then return clear() end
      oldest = unpack_from(ENTRY, call('LINDEX', key, '1'))
      d = unpack_from(ENTRY, call('LINDEX', key, '-1'))
    end,

    reset = clear,
  }
end
