-- The parts of a key's state that few keys have: the Lua form of extras.rs. A part that a key lacks is nil.
--
--   grant    given, spent, from, ends: extra quota, which is spent before the key's own
--   pending  count, ends: the cost of the requests whose responses are not known yet
--   blocks   count, ends: how many blocks the key has had without a day between them
--   order    blocked, lifted, granted, reset, ends: the serials of the last of those; every key has this part
--   shorter  the window of a key's second period, as version 0.2 stored it; it is only read, into a ledger
--   text     the key's text, kept beside a block so that it can be listed
--
-- Any operation must see the grant, so it is a trailer on the key's own state. The rest are in a companion key.
--
-- Times are microseconds since the epoch, and durations are nanoseconds, as in Rust.

local min, max = math.min, math.max

local TRAILER = '<ddddd'
local TAG, COMPANION, COMPANION_SIZE = 0xE171, '<Hdddddddddddddddddd', 146
local MAX_COUNT, DAY = 2 ^ 53, 86400e6
-- Pending charges count as settled this long after the last of them, in case their node has died.
local PENDING_FOR = 300e6

local Extras = {}
Extras.__index = Extras

local function unless_over(part) return part.ends > now and part or nil end

-- The extras in a key's companion and its trailer, either of which may be missing; nil if the companion is not ours.
function Extras.load(companion, trailer)
  local order = { blocked = 0, lifted = 0, granted = 0, reset = 0, ends = 0 }
  local extras = setmetatable({ order = order }, Extras)
  if trailer then
    local grant = {}
    grant.given, grant.spent, grant.from, grant.ends = unpack_from(TRAILER, trailer)
    extras.grant = unless_over(grant)
  end
  if not companion then
    return extras
  end
  local stored = #companion >= COMPANION_SIZE and { unpack_from(COMPANION, companion) }
  if not stored or stored[1] ~= TAG then
    return nil
  end
  extras.pending = unless_over({ count = stored[2], ends = stored[3] })
  extras.blocks = unless_over({ count = stored[4], ends = stored[5] })
  if stored[14] > now then
    order.lifted, order.blocked, order.granted, order.reset = stored[6], stored[8], stored[10], stored[11]
    order.ends = stored[14]
  end
  extras.shorter = stored[16] > 0 and { unpack(stored, 15, 18) } or nil
  extras.text = string.sub(companion, COMPANION_SIZE + 1)
  return extras
end

local NONE = { count = 0, ends = 0, given = 0, spent = 0 }

local function write_companion(extras, index, text, busy_for)
  local pending, blocks, order = extras.pending or NONE, extras.blocks or NONE, extras.order
  local ends = max(pending.ends, blocks.ends, order.ends, text ~= '' and now + busy_for / 1000 or 0)
  if ends > now then
    local value = pack(COMPANION, TAG, pending.count, pending.ends, blocks.count, blocks.ends,
      order.lifted, 0, order.blocked, 0, order.granted, order.reset, 0, 0, order.ends, 0, 0, 0, 0, 0)
    write(index, value .. text, (new_ttl((ends - now) * 1000)))
  elseif values[index] then
    call('DEL', keys[index])
    values[index] = false
  end
end

-- Writes the companion, if it is named. Returns the grant's trailer if there is one, and `busy_for` raised to how
-- long the state is needed for that.
function Extras:save(rare, index, blocked, busy_for)
  local grant = self.grant
  if rare and rare.companion ~= 0 then
    write_companion(self, index + rare.companion, blocked > 0 and (rare.text or self.text) or '', busy_for)
  end
  if not grant then
    return nil, busy_for
  end
  return pack(TRAILER, grant.given, grant.spent, grant.from, grant.ends, -1), max(busy_for, (grant.ends - now) * 1000)
end

function Extras:block_count()
  return (self.blocks or NONE).count
end

-- A snapshot's numbers for the grant, the pending cost, the count of blocks and the last lifting of one.
function Extras:snapshot()
  local grant_for = max((self.grant or NONE).ends - now, 0) * 1000
  return self:grant_left(), grant_for, (self.pending or NONE).count, self:block_count(), self.order.lifted
end

function Extras:grant_left()
  return self.grant and max(self.grant.given - self.grant.spent, 0) or 0
end

function Extras:add_grant(amount, ends)
  local grant = self.grant or { given = 0, spent = 0, from = now, ends = 0 }
  grant.given, grant.ends = min(grant.given + amount, MAX_COUNT), max(grant.ends, ends)
  self.grant = grant
end

-- Pays as much of `cost` from the grant as it can, and returns the rest.
function Extras:spend_grant(cost)
  if not self.grant then return cost end
  local paid = min(self:grant_left(), cost)
  self.grant.spent = self.grant.spent + paid
  return cost - paid
end

function Extras:add_pending(cost)
  local count = min((self.pending or NONE).count + cost, MAX_COUNT)
  self.pending = count > 0 and { count = count, ends = now + PENDING_FOR } or nil
end

-- Notes a request that has passed, and returns the part of its cost that the key's own quota pays.
function Extras:take(params, cost)
  if params.counts_responses then self:add_pending(cost) end
  return self:spend_grant(cost)
end

function Extras:settle_pending(cost)
  local pending = self.pending
  if pending and pending.count > cost then pending.count = pending.count - cost else self.pending = nil end
end

-- Notes the refund of a charge made `age` ago, and returns the part that goes to the key's own quota.
function Extras:give_back(cost, age)
  self:settle_pending(cost)
  local grant = self.grant
  if not grant or now - math.floor(age / 1000) < grant.from then return cost end
  local paid = min(grant.spent, cost)
  grant.spent = grant.spent - paid
  return cost - paid
end

-- The time until `need` is there, if `spare` of it need not come from the key's own quota.
local function wait_with_spare(params, need, spare)
  return spare > 0 and need <= spare and 0 or params.algorithm.wait(params, need - spare)
end

-- The time until `need` is there, with the grant's help for as long as that lasts.
function Extras:wait(params, need)
  local granted = self:grant_left()
  local wait = wait_with_spare(params, need, granted)
  return (granted == 0 or now + wait / 1000 < self.grant.ends) and wait or params.algorithm.wait(params, need)
end

-- Blocks the key for at least `length`, and returns what is then left of its block. `repeats` is added to the count
-- of its blocks, unless it is `blocked` already.
function Extras:block(params, blocked, length, repeats, at_serial)
  local order, count = self.order, self:block_count() + (blocked == 0 and repeats or 0)
  if length > blocked and params.blocks and params.blocks[2] and count > 0 then
    self.blocks = { count = count, ends = now + length / 1000 + DAY }
  end
  order.blocked, order.ends = max(order.blocked, at_serial), max(order.ends, now + length / 1000)
  return max(blocked, length)
end

-- Ends the block, and returns what is left of it: nothing.
function Extras:lift(params, blocked, at_serial)
  local order = self.order
  local matters_for = max(blocked, params.blocks and params.blocks[1] or 0, min(2 * params.period, DAY * 1000))
  order.lifted, order.ends = max(order.lifted, at_serial), max(order.ends, now + matters_for / 1000)
  return 0
end

-- The length of the block that a refusal for `wait` starts, or 0 if only pending charges are in its way. The
-- block runs from the last charge, which was `served` ago. It lasts at least as long as the wait, so that a try in
-- between cannot start another.
function Extras:start_block(params, need, wait, served)
  if wait_with_spare(params, need, self:grant_left() + (self.pending or NONE).count) == 0 then return 0 end
  local length = max(params.blocks[min(self:block_count() + 1, #params.blocks)] - served, wait)
  return self:block(params, 0, length, 1, serial())
end

return Extras
