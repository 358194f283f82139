-- Runs a batch. This is the Lua form of account.rs; script.rs has the layout of ARGV[1] and the reply.
--
-- A line `--: name` stands for the part of that name in each algorithm's file, which is the Lua form of
-- the Rust file of the same name. program.rs puts the parts in place, because Redis would make functions
-- anew on every call, and that took longer than the work itself.

local pack, unpack_from, call, format = struct.pack, struct.unpack, redis.call, string.format
local math = math
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local batch, keys = ARGV[1], KEYS

-- `now` is microseconds since the epoch. Durations are nanoseconds, as in Rust.
local now, spare_seconds, rows, strings, at = unpack_from('<dI2I2B', batch)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end
local this_second = now - now % 1000000
local into_second = (now - this_second) * 1000

-- The step in hand, and how its algorithm's state is stored.
local step, wanted, meter, kind, calendar, burst, span, warm_up, block_for, cost, need, patience, first, second
local tag, layout, size
-- The key in hand and its state. Each algorithm says what it keeps in `a` to `e`.
local key, value, stamp, blocked, kept, a, b, c, d, e
--: locals

local values = strings == 1 and call('MGET', unpack(keys)) or {}
local replies = rows > 1 and { pack('<d', now) }
local last_seconds, ttl
local row, index, run, times = 0, 0, 0, 0
-- All of a group are probed first, and then charged unless one was refused.
local probing, group_refused, group_at, group_row, group_end = false, false, 0, 0, 0

while row < rows do
  if run > 1 then
    index, run = index + 1, run - 1
  else
    local from, step_at, together = at
    index, run, step_at, times, together, at = unpack_from('<I2I2I4I2I2', batch, at)
    if together > 1 and row >= group_end then
      probing, group_refused, group_at, group_row, group_end = true, false, from, row, row + together
    end
    if step_at ~= step then
      step = step_at
      wanted, meter, kind, calendar, burst, span, warm_up, block_for, cost, need, patience, first, second =
        unpack_from('<BBBBI4dddI4I4ddd', batch, step)
      --: layout
    end
  end
  row = row + 1

  -- A value is false if the key is new, and nil if it is not ours.
  key, value = keys[index], values[index]
  --: load
  if value == false then
    stamp, blocked, kept, a, b, c, d, e = now, 0, 0, 0, 0, 0, 0, 0
  elseif value and #value == size then
    local found
    found, stamp, blocked, kept, a, b, c, d, e = unpack_from(layout, value)
    if found ~= tag or not (stamp > 0 and stamp < 2 ^ 53) then value = nil end
  else
    value = nil
  end

  local reply
  if value ~= nil then
    -- 1 take, 2 probe, 3 peek, 4 force, 5 refund, 6 reset, 7 block, 8 lease, 9 renew.
    local action = probing and 2 or wanted
    local keep, elapsed = meter > 1 and value, (now - stamp) * 1000
    if elapsed < 0 then keep, elapsed = true, 0 end
    if blocked > elapsed then blocked = blocked - elapsed else blocked = 0 end
    if action == 6 then
      blocked = 0
      --: reset
    end
    --: advance

    local granted, wait, mark = 0, 0, 0
    if action <= 4 then
      while granted < times do
        if action ~= 4 then
          --: wait
          if blocked > 0 or wait > patience then break end
        end
        granted = granted + 1
        if action == 1 or action == 4 then
          keep = true
          --: spend
        end
      end
      if granted < times then
        group_refused = true
        if action ~= 3 and blocked == 0 and block_for > 0 then blocked, keep = block_for, true end
      end
    else
      granted, keep = 1, true
      if action == 5 then
        --: refund
      elseif action == 7 then
        blocked = first
      elseif action == 8 then
        granted = 0
        --: lease
      elseif action == 9 then
        --: renew
      end
    end

    -- How long the state matters, and its snapshot.
    local busy, x, y, z
    --: finish
    local ours = true
    if keep then
      -- `kept` is the seconds that the key lives from the start of its stamp's second. Leaving its TTL
      -- alone makes a write much cheaper, so a key that is in use gets up to an hour more than it needs.
      local seconds = (into_second + (blocked > busy and blocked or busy)) / 1e9
      if kept > 0 then kept = kept - (this_second - stamp + stamp % 1000000) / 1000000 end
      local extend = seconds >= kept
      if extend then
        seconds = seconds - seconds % 1 + 1
        if value then seconds = seconds + (seconds < 3600 and seconds or 3600) end
        if seconds ~= last_seconds then last_seconds, ttl = seconds, format('%d', seconds + spare_seconds) end
        kept = seconds
      end
      local new = pack(layout, tag, now, blocked, kept < 2 ^ 24 and kept or 2 ^ 24 - 1, a, b, c, d, e)
      if meter > 1 then
        --: save
        if extend then call('EXPIRE', key, ttl) end
      elseif not extend then
        call('SETRANGE', key, '0', new)
      elseif value then
        call('SET', key, new, 'EX', ttl)
      else
        -- MGET shows a key of another type as missing.
        ours = call('SET', key, new, 'EX', ttl, 'NX')
      end
      if ours then
        values[index] = new
        -- Where all passed at once, the stored value says all there is to say.
        if meter <= 1 and action == 1 and granted == times and wait == 0 then reply = new end
      end
    end
    if ours and not reply then
      reply = pack('<Bdddddd', blocked > 0 and 1 or 0, granted, blocked > wait and blocked or wait, mark, x, y, z)
    end
  end
  reply = reply or '\2'
  if not replies then return pack('<dc0', now, reply) end
  replies[row + 1] = reply

  if probing and row == group_end then
    probing = false
    if not group_refused then at, row = group_at, group_row end
  end
end
return table.concat(replies)
