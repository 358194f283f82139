-- A list: the state, then one element for each charge, oldest first.
-- a: the log's own time, b: its period, d: the newest entry's time, all in microseconds; c: the total.

--: locals
-- The list's first elements as they were loaded, whether it exists, and the oldest live entry's time.
local head, exists, oldest

-- Walks from the oldest entry to the first that is after `horizon` and brings the costs up to `enough`.
-- Returns its time, and the number and the costs of those before it.
local function walk(list, loaded, horizon, enough)
  local passed, costs, chunk, from = 0, 0, loaded or {}, 2
  while true do
    for place = from, #chunk do
      local time, own = struct.unpack('<dI4', chunk[place])
      if time > horizon and costs + own >= enough then return time, passed, costs end
      passed, costs = passed + 1, costs + own
    end
    local last = passed + math.min(passed, 500) + 8
    chunk, from = redis.call('LRANGE', list, string.format('%d', passed + 1), string.format('%d', last)), 1
    if #chunk == 0 then return nil, passed, costs end
  end
end

-- Returns the total, the newest entry's time and the expiry of a log that is gone.
local function clear(list)
  redis.call('DEL', list)
  head, exists, oldest = nil, false, nil
  return 0, 0, 0
end

--: layout
tag, layout, size = 0x1171, '<Hddddddd', 58

--: load
head, oldest = redis.pcall('LRANGE', key, '0', '2'), nil
if head.err and not string.find(head.err, 'WRONGTYPE', 1, true) then error(head) end
exists = head[1]
if head.err then value = nil else value = exists or false end

--: save
if exists then call('LSET', key, '0', new) else call('LPUSH', key, new) end

--: reset
c, d, expires = clear(key)

--: advance
keep = keep or value
a = b == 0 and now or a + elapsed / 1000
local horizon = a - math.min(b, span / 1000)
b = span / 1000
if c > 0 and d <= horizon then
  c, d, expires = clear(key)
elseif c > 0 then
  local gone, costs
  oldest, gone, costs = walk(key, head, horizon, 0)
  if gone > 0 then
    -- The last entry to go stays as the place for the state.
    call('LTRIM', key, string.format('%d', gone), '-1')
    head, c = nil, c - costs
  end
end

--: wait
local excess = c + need - burst
wait = d > a and (d - a) * 1000 or 0
if excess > 0 then wait = math.max(((excess < c and walk(key, head, 0, excess) or d) + b - a) * 1000, wait) end

--: spend
mark = math.max(d, a + wait / 1000)
if cost > 0 and (c < 200000 or call('LLEN', key) <= 200000) then
  local entry = pack('<dI4', mark, cost)
  if exists then call('RPUSH', key, entry) else exists = call('RPUSH', key, '', entry) end
  c, d, oldest = c + cost, mark, oldest or mark
end

--: refund
-- An entry that has just expired may still be in the list, as the place for the state.
if c > 0 and second >= oldest and call('LREM', key, '-1', pack('<dI4', second, cost)) > 0 then
  c = c - cost
  if c == 0 then
    c, d, expires = clear(key)
  else
    oldest = unpack_from('<d', call('LINDEX', key, '1'))
    d = unpack_from('<d', call('LINDEX', key, '-1'))
  end
end

--: busy
busy = c > 0 and (d + b - a) * 1000 or 0

--: snapshot
x, y, z = c, oldest and (oldest + b - a) * 1000 or 0, c > 0 and (d + b - a) * 1000 or 0
