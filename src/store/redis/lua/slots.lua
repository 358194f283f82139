-- A sorted set: the state at score -1, and each holder's fencing number at the time its lease ends.
-- a: the set's own time in microseconds, b: the last fencing number, c: the slots held.
-- Numbers are passed as text, since some versions of Redis would write them in exponent form.

--: layout
tag, layout, size = 0x5171, '<Hdddddd', 50

--: load
local state = redis.pcall('ZRANGEBYSCORE', key, '-1', '-1')
if state.err and not string.find(state.err, 'WRONGTYPE', 1, true) then error(state) end
value = state[1]
if not value and call('EXISTS', key) == 0 then value = false end

--: save
call('ZADD', key, '-1', new)
if value and value ~= new then call('ZREM', key, value) end

--: advance
keep = keep or value
a = a == 0 and now or a + elapsed / 1000
if c > 0 then c = c - call('ZREMRANGEBYSCORE', key, '0', string.format('%d', a)) end

--: wait
wait = c + need <= burst and 0 or 1e9

--: spend
b = math.max(now, b + 1)
c, mark = c + call('ZADD', key, string.format('%d', a + span / 1000), string.format('%d', b)), b

--: refund
c = c - call('ZREM', key, string.format('%d', second))

--: renew
local fence = string.format('%d', second)
if call('ZSCORE', key, fence) then call('ZADD', key, string.format('%d', a + span / 1000), fence) else granted = 0 end

--: busy
busy = math.max(span, (b - now) * 1000)

--: snapshot
x, y, z = c, 0, 0
