-- A sorted set: the state at score -1, and each holder's fencing number at the time its lease ends.
-- a: the set's own time in microseconds, b: the last fencing number, c: the slots held.
do
  meters[6] = {
    tag = 0x5171, format = '<I2ddddd', size = 42,

    load = function()
      local found = try('ZRANGEBYSCORE', key, '-1', '-1')
      if found and found[1] then return found[1] end
      if found and call('EXISTS', key) == 0 then return false end
    end,

    save = function(value, ttl, old)
      call('ZADD', key, '-1', value)
      if old and old ~= value then call('ZREM', key, old) end
      call('EXPIRE', key, ttl)
    end,

    advance = function(elapsed)
      a = a == 0 and now or a + elapsed / 1000
      if c > 0 then c = c - call('ZREMRANGEBYSCORE', key, '0', digits(a)) end
    end,

    wait = function(need)
      return c + need <= burst and 0 or 1e9
    end,

    spend = function()
      b = max(now, b + 1)
      c = c + call('ZADD', key, digits(a + span / 1000), digits(b))
      return b
    end,

    finish = function()
      return max(span, (b - now) * 1000), c, 0, 0
    end,

    refund = function(_, _, fence)
      c = c - call('ZREM', key, digits(fence))
    end,

    renew = function(fence)
      local held = call('ZSCORE', key, digits(fence))
      if held then call('ZADD', key, digits(a + span / 1000), digits(fence)) end
      return held
    end,

    reset = function() end,
  }
end
