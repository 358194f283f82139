-- The operations that decide no request: the Lua form of `amend` in key_state.rs, and of `run_beside` in
-- with_ledger.rs.
--
-- Times are microseconds since the epoch, and durations are nanoseconds, as in Rust.

local max = math.max

-- An admin action's first two arguments are its serial, and 1 if it is late. These are the methods of `Issued`.
local function follows(arguments, earlier)
  return arguments[2] == 0 or arguments[1] >= earlier
end

local function after(arguments, earlier)
  return arguments[2] == 1 and arguments[1] or max(arguments[1], earlier + 1)
end

-- Returns what is left of the block, how much passed (a lease's tokens, or else 1 or 0), and the ticket's position.
local function amend(operation, extras, blocked)
  local params, action, cost = operation.params, operation.action, operation.cost
  local algorithm, arguments, order = amendable(params.algorithm), operation.rare.arguments, extras.order
  if action == 'refund' then
    local age = max(now - arguments[2], 0) * 1000
    algorithm.refund(params, extras:give_back(cost, age), age, arguments[4], arguments[3] > 0)
  elseif action == 'confirm' then
    extras:settle_pending(cost)
  elseif action == 'force' then
    return blocked, 1, algorithm.spend(extras:take(params, cost), 0)
  elseif action == 'backdate' then
    -- A request belongs to the fixed window that admitted it, however late it is settled.
    local since_admitted = params.kind == 'fixed' and arguments[2] > 0 and (now - arguments[2]) * 1000 or 0
    algorithm.backdate(params, extras:spend_grant(cost), max(arguments[1], since_admitted))
  elseif action == 'uncharge' then
    algorithm.uncharge(params, extras:give_back(cost, arguments[1]), arguments[1])
  elseif action == 'lease' then
    if blocked > 0 then
      return blocked, 0, 0
    end
    local unit, from_grant = max(operation.need, 1), math.min(extras:grant_left(), cost)
    from_grant = from_grant - from_grant % unit
    extras:spend_grant(from_grant)
    return 0, from_grant + algorithm.lease(cost - from_grant, unit, arguments[1]), 0
  elseif action == 'renew' or action == 'hold' then
    local fence = arguments[1]
    return blocked, (not algorithm.renew or algorithm.renew(params, fence, action == 'hold')) and 1 or 0, fence
  elseif action == 'reset' then
    if follows(arguments, order.blocked) then
      blocked, extras.blocks = extras:lift(params, blocked, after(arguments, order.blocked)), nil
    end
    if follows(arguments, order.granted) then
      extras.grant = nil
    end
    order.reset, extras.pending = max(order.reset, arguments[1]), nil
    algorithm.reset(params)
  elseif action == 'block' and follows(arguments, order.lifted) then
    blocked = extras:block(params, blocked, arguments[3], cost, after(arguments, order.lifted))
  elseif action == 'unblock' and follows(arguments, order.blocked) then
    blocked = extras:lift(params, blocked, after(arguments, order.blocked))
  elseif action == 'grant' and params.kind ~= 'slots' then
    local ends = algorithm.show and algorithm.fields() or now + params.period / 1000
    extras:add_grant(cost, ends)
    order.granted, order.ends = serial(), max(order.ends, ends)
  end
  return blocked, 1, 0
end

local COUNTERS = {
  force = 'charged', backdate = 'charged', lease = 'charged', refund = 'refunded', uncharge = 'refunded',
  grant = 'granted',
}

-- The same as `amend`, for a key that may have a ledger. `own` is then the operation's period.
return function(operation, extras, blocked, ledger, own)
  if not ledger then
    return amend(operation, extras, blocked)
  end
  local Ledger, action, arguments = require('ledger'), operation.action, operation.rare.arguments
  local time, lineage = now, 0
  if action == 'refund' or action == 'backdate' or action == 'uncharge' then
    time = arguments[2] > 0 and math.min(arguments[2], now) or now - math.floor(arguments[1] / 1000)
    lineage = arguments[3]
  end
  -- A refund from a later lineage shows that the store has gone back. In the older lineage, it would be forgotten
  -- with a reset that a merge brings back.
  if action == 'refund' and lineage > ledger.lineage then
    ledger.lineage = lineage
    Ledger.start_lineage(ledger)
  end
  local is_done = action == 'reset' and arguments[2] == 1 and arguments[1] <= ledger.reset or
    lineage > 0 and lineage < ledger.reset
  local passes, position = 1, 0
  if not is_done then
    blocked, passes, position = amend(operation, extras, blocked)
  end
  if action == 'reset' and not is_done then
    ledger.reset = after(arguments, ledger.lineage)
  elseif action == 'lease' then
    ledger.last_width = own.width
  end
  if action == 'grant' or ledger.lineage < ledger.reset then
    Ledger.start_lineage(ledger)
  end
  if COUNTERS[action] then
    local amount = action == 'lease' and passes or operation.cost
    if action == 'refund' and lineage == 0 then
      -- A charge from before the key had a ledger may have expired without getting into it.
      local is_counted = false
      for _, period in ipairs(ledger) do
        is_counted = is_counted or period[1] and period[1].first == 0 and
          (not operation.params.algorithm.show or period.ends == arguments[4] or arguments[4] > now)
      end
      amount = is_counted and amount or 0
    end

    Ledger.add(ledger, own, operation.params, time, lineage, COUNTERS[action], amount)
  end
  if operation.params.algorithm.show then
    Ledger.show(ledger, own, operation.params, extras)
  end
  return blocked, passes, position
end
