-- Does one operation on one key: the Lua form of key_state.rs, and with ledger.lua that of with_ledger.rs.
--
-- Times are microseconds since the epoch, and durations are nanoseconds, as in Rust.
--
-- An algorithm's module holds one key's state at a time, from `load` to `save`. Its functions are those of
-- the trait in algorithm_state.rs. Every stored state starts with a tag, the time at which it was written,
-- what was then left of its block, and the time until which its TTL is sure to last. It may end with a trailer:
-- a ledger, a grant, or both.

-- The replies for a value that is not ours, and for an operation that has to be sent again. codec/reply.rs has the
-- other replies.
local FOREIGN, NOT_RUN = '\2', '\3'
local GRANT_SIZE = 40

-- Does `action` on the key at `index`, up to `times` times. Returns the reply, and false if one was refused.
--
-- With `may_hold_back`, a probe becomes a take if one write is all that this changes. That write is then left to the
-- caller: its value and its TTL are returned too.
local function apply(operation, index, action, times, may_hold_back)
  local params, rare = operation.params, operation.rare
  local algorithm = params.algorithm
  local decides = action == 'take' or action == 'probe' or action == 'peek'
  if not decides and algorithm.puts_off and algorithm.puts_off(action) then
    return NOT_RUN, true
  end

  -- `flags` are those of the reply.
  local flags, known, companion = 0, nil, nil
  if rare then
    local receipt = rare.receipt ~= 0 and (tonumber(values[index + rare.receipt]) or 0)
    if receipt and rare.number <= receipt then
      action, decides, flags = 'peek', true, 4
    elseif receipt and rare.previous > receipt then
      return NOT_RUN, true
    end
    if action == 'merge' or rare.others ~= '' then
      known = require('merge').gather(operation, index)
    end
    companion = rare.companion ~= 0 and values[index + rare.companion]
  end

  local stamp, blocked, expires, trailer, has_other_period = algorithm.load(values[index], keys[index], params)
  if not (stamp and stamp > 0 and stamp < 2 ^ 53) then
    return FOREIGN, true
  end
  local Ledger, ledger, own, extras, changed, has_expired, is_converted, raised
  if trailer and #trailer ~= GRANT_SIZE then
    Ledger = require('ledger')
    ledger, trailer = Ledger.read(trailer)
    if not ledger then
      return FOREIGN, true
    end
    has_expired = not ledger[1]
    if has_expired and algorithm.show then
      -- A window's own fields only repeat its ledger, which has expired.
      has_other_period = select(5, algorithm.load(false))
    end
    ledger = ledger[1] and ledger
  end
  if trailer or companion or not decides or params.counts_responses or known and known[1] then
    extras = require('extras').load(companion, trailer)
    if not extras then
      return FOREIGN, true
    end
  end
  if not ledger and (params.keeps_ledger or has_other_period or known and known[1] and known[1].ledger or
    params.is_billed and (action == 'reset' or action == 'grant')) then
    Ledger = require('ledger')
    ledger = expires == 0 and not extras and Ledger.new() or
      require('merge').to_ledger(algorithm, params, stamp, extras, action == 'merge' or has_expired)
    is_converted, changed = not has_expired, algorithm.show and ledger[1] ~= nil
  end
  local holds_back = may_hold_back and not extras and not algorithm.writes_itself
  if holds_back then
    action = 'take'
  end

  -- After time steps back, counting starts again from the new time.
  local elapsed = (now - stamp) * 1000
  if elapsed < 0 then
    elapsed, changed = 0, true
  end
  if blocked ~= 0 then
    blocked = blocked > elapsed and blocked - elapsed or 0
  end
  local keeps_longer = operation.keeps_longer or ledger and params.kind == 'log' and Ledger.has_longer(ledger, params)
  if algorithm.advance(params, elapsed, keeps_longer) then
    changed = true
  end
  if known and known[1] then
    blocked, raised = require('merge').merge(params, extras, ledger, blocked, known)
    if raised and action == 'merge' then
      -- Without a ledger, a write since the snapshot may explain why there was less.
      flags = (known[1].ledger or expires == 0 or stamp <= known[1].at) and 24 or 8
    end
    changed = changed or raised
  end
  local changed_before, is_new_period = changed, false
  changed = false

  if ledger and action ~= 'merge' and action ~= 'notify' then
    own, changed, is_new_period = Ledger.enter(ledger, params)
    extras, changed = Ledger.show(ledger, own, params, extras, changed)
  end

  local passes, wait, position = 0, 0, 0
  if decides then
    local need, cost = operation.need, operation.cost
    repeat
      if extras then
        wait = extras:wait(params, need)
      else
        wait = algorithm.wait(params, need)
      end
      if blocked ~= 0 or wait ~= 0 and wait > operation.max_wait then
        if blocked == 0 and params.blocks and action ~= 'peek' and operation.max_wait == 0 and
          need <= params.burst then
          extras = extras or require('extras').load()
          local served = algorithm.since_last_charge and algorithm.since_last_charge() or
            (params.kind == 'slots' or action == 'take' and passes > 0) and 0 or elapsed
          blocked = extras:start_block(params, need, wait, served)
          if blocked > 0 then
            flags, changed = flags + 32, true
          end
        end
        holds_back = false
        break
      end
      passes = passes + 1
      if action == 'take' then
        changed, position = true, algorithm.spend(extras and extras:take(params, cost) or cost, wait)
      end
    until passes == times
    if own and action == 'take' and passes > 0 then
      ledger.last_width = own.width
      Ledger.add(ledger, own, params, now, 0, 'charged', passes * cost)
    end
    -- A window records the quota of a request that it refuses too, so that an operator sees why.
    if own and (algorithm.show and action ~= 'peek' or action == 'take' and passes > 0) then
      changed = Ledger.apply(own, params) or changed
    end
  elseif action == 'merge' then
    passes = 1
  elseif action == 'notify' then
    local amount = operation.cost + (extras.pending and extras.pending.count or 0)
    changed = ledger and Ledger.claim(ledger, amount, unpack(rare.arguments))
    passes = changed and 1 or 0
  else
    changed, blocked, passes, position = true, require('amend')(operation, extras, blocked, ledger, own)
  end

  local value, ttl, packed_ledger, keep_until
  -- A request that is confirmed after its day must not start the next, which would take in a longer period's usage.
  if is_new_period and (not changed or action == 'confirm' and ledger[2]) then
    table.remove(ledger)
  end
  -- A bucket or a log would convert to less at a later time, so no node may see a ledger that was not stored.
  if is_converted and not (algorithm.show or changed or raised) then
    ledger = nil
  end
  changed = changed or changed_before
  if ledger then
    if rare and ledger.name == '' and rare.name ~= '' and ledger[1] then
      ledger.name, changed = rare.name, true
    end
    packed_ledger, keep_until = Ledger.write(ledger)
  end
  if changed then
    local busy_for, new_trailer = algorithm.busy_for(params), nil
    if blocked > busy_for then
      busy_for = blocked
    end
    if extras then
      new_trailer, busy_for = extras:save(rare, index, blocked, busy_for)
    end
    if ledger then
      -- A window's grant is in its ledger.
      new_trailer = new_trailer and not algorithm.show and packed_ledger .. new_trailer or packed_ledger
      busy_for = math.max(busy_for, (keep_until - now) * 1000)
    end
    if now + busy_for / 1000 >= expires then
      ttl, expires = new_ttl(busy_for, expires > 0)
    end
    -- An algorithm returns its state if that is a string, and otherwise writes it itself.
    value = algorithm.save(blocked, expires, new_trailer, ttl)
    if value then
      if not ttl and #value ~= #values[index] then
        -- Only SET can change a value's length, and it needs a TTL.
        ttl, expires = new_ttl(busy_for, true)
        value = algorithm.save(blocked, expires, new_trailer)
      end
      if not holds_back and not write(index, value, ttl) then
        return FOREIGN, true
      end
    end
    if not decides and rare and rare.receipt ~= 0 then
      write(index + rare.receipt, string.format('%d', rare.number), rare.keep_for)
    end
  end

  -- Where all passed at once, a bucket's or a window's usual value says all that a reply would, and is sent as it.
  local reply = action == 'take' and passes == times and wait == 0 and not extras and value and #value <= 58 and value
  if not reply then
    local first, second, third = algorithm.usage(params)
    ledger = ledger and ledger[1]
    flags = flags + (extras and 1 or 0) + (ledger and 2 or 0)
    reply = pack('<BBdddddddd', 0, flags, now, passes, blocked > wait and blocked or wait, position, blocked,
      first, second, third)
    if extras then
      reply = reply .. pack('<ddddd', extras:snapshot())
    end
    if ledger then
      reply = reply .. packed_ledger
    end
  end
  return reply, passes == times, holds_back and value, ttl
end
