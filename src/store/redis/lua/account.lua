-- Runs a batch. This is the Lua form of account.rs; script.rs has the layout of ARGV[1] and the reply.

local TAKE, PROBE, PEEK, FORCE, REFUND, RESET, BLOCK, LEASE = 1, 2, 3, 4, 5, 6, 7, 8
local REPLY, FOREIGN = '<Bdddddd', 2
local batch, keys = ARGV[1], KEYS

local operations, spare_seconds, strings, at
now, spare_seconds, operations, strings, at = unpack_from('<dI2I2B', batch)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

local values = strings == 1 and call('MGET', unpack(keys)) or {}
local ttls, replies = {}, { pack('<d', now) }
local step, meter, action, block_for, cost, need, patience, first, second

-- Does one operation `times` times. Returns its reply, and whether it was refused.
local function run(index, step_at, times, instead)
  if step_at ~= step then
    step = step_at
    action, kind, calendar, burst, span, warm_up, block_for, cost, need, patience, first, second =
      unpack_from('<BBBI4dddI4I4ddd', batch, step)
    meter = meters[kind]
  end
  local meter, action = meter, instead or action
  key = keys[index]

  -- A value is false if the key is new, and nil if it is not ours.
  local value, stamp, blocked = values[index], now, 0
  if meter.load then value = meter.load() end
  if value and #value == meter.size then
    local tag
    tag, stamp, blocked, a, b, c, d, e = unpack_from(meter.format, value)
    if tag ~= meter.tag or not (stamp > 0 and stamp < 2 ^ 53) then value = nil end
  elseif value == false then
    a, b, c, d, e = 0, 0, 0, 0, 0
  else
    value = nil
  end
  if value == nil then return pack(REPLY, FOREIGN, 0, 0, 0, 0, 0, 0) end

  local keep, elapsed = meter.load and value, (now - stamp) * 1000
  if elapsed < 0 then keep, elapsed = true, 0 end
  blocked = blocked > elapsed and blocked - elapsed or 0
  meter.advance(elapsed)

  local granted, wait, mark = 0, 0, 0
  if action <= PEEK then
    while granted < times do
      wait = meter.wait(need)
      if blocked > 0 or wait > patience then break end
      granted = granted + 1
      if action == TAKE then mark, keep = meter.spend(cost, wait), true end
    end
    if granted < times and action ~= PEEK and blocked == 0 and block_for > 0 then
      blocked, keep = block_for, true
    end
  else
    granted, keep = 1, true
    if action == FORCE then
      meter.spend(cost, 0)
    elseif action == REFUND then
      meter.refund(cost, first, second)
    elseif action == RESET then
      blocked = 0
      if meter.reset then
        meter.reset()
      else
        a, b, c, d, e = 0, 0, 0, 0, 0
        meter.advance(0)
      end
    elseif action == BLOCK then
      blocked = first
    elseif action == LEASE then
      granted = blocked == 0 and meter.lease(cost, need, first) or 0
    elseif not meter.renew(second) then
      granted = 0
    end
  end

  local busy, x, y, z = meter.finish()
  if keep then
    if blocked > busy then busy = blocked end
    local seconds = busy / 1e9
    seconds = seconds - seconds % 1 + spare_seconds
    local ttl, new = ttls[seconds], pack(meter.format, meter.tag, now, blocked, a, b, c, d, e)
    if not ttl then
      ttl = digits(seconds)
      ttls[seconds] = ttl
    end
    if meter.save then
      meter.save(new, ttl, value)
    elseif value then
      call('SET', key, new, 'EX', ttl)
    elseif not call('SET', key, new, 'EX', ttl, 'NX') then
      -- MGET shows a key of another type as missing.
      return pack(REPLY, FOREIGN, 0, 0, 0, 0, 0, 0)
    end
    values[index] = new
  end
  if blocked > wait then wait = blocked end
  return pack(REPLY, blocked > 0 and 1 or 0, granted, wait, mark, x, y, z), granted < times
end

local done = 0
while done < operations do
  local index, step_at, times, together, after = unpack_from('<I2I4I2I2', batch, at)
  if together == 1 then
    replies[done + 2], at = run(index, step_at, times), after
  else
    -- All of a group are probed first, and are spent only if none is refused.
    local start, any_refused = at, false
    for pass = 1, 2 do
      at = start
      for member = 1, together do
        local refused
        index, step_at, times, after, at = unpack_from('<I2I4I2I2', batch, at)
        replies[done + member + 1], refused = run(index, step_at, times, pass == 1 and PROBE or nil)
        any_refused = any_refused or refused
      end
      if any_refused then break end
    end
  end
  done = done + together
end
return table.concat(replies)
