-- Takes into a key's state what a node knows of it, or what it has used under another algorithm: the Lua form of
-- merge.rs, of `join` in ledger.rs, and of `to_ledger` in with_ledger.rs.
--
-- Times are microseconds since the epoch, and durations are nanoseconds, as in Rust.

local min, max = math.min, math.max
local MAX_COUNT, OLD_USAGE, OLD_GRANT = 2 ^ 53, 0, 1
local COUNTERS = { 'charged', 'refunded', 'granted' }
-- The module of each algorithm, in the order of `Kind`.
local MODULES = { 'bucket', 'bucket', 'window', 'window', 'log' }

local Merge = {}

-- Two tallies as one: their sum, or `with` of each counter.
function Merge.combine(one, other, with)
  local tally = { first = min(one.first, other.first), last = max(one.last, other.last) }
  for _, counter in ipairs(COUNTERS) do
    tally[counter] = min(with and with(one[counter], other[counter]) or one[counter] + other[counter], MAX_COUNT)
  end
  return tally
end

-- A ledger of what a key without one has used so far. `algorithm` has the key loaded. `starts_empty` leaves out
-- a bucket's or a log's usage.
function Merge.to_ledger(algorithm, params, stamp, extras, starts_empty)
  local Ledger, own_width = require('ledger'), math.floor(params.period / 1000)
  local ledger = Ledger.new()
  if starts_empty and not algorithm.show then
    return ledger
  end
  local function add(width, start, ends, count)
    local period = Ledger.new_period(params, width, start, ends)
    if count > 0 and period.keep_until > now then
      Ledger.tally(period, OLD_USAGE).charged, period.charged_at = count, min(stamp, ends - 1)
      ledger[#ledger + 1] = period
    end
  end
  local function add_window(ends, width, count, last)
    local start, own_end = Ledger.window_at(params, ends - 1)
    start = width == own_width and own_end == ends and start or min(ends - width, stamp)
    add(width, start - width, start, last)
    add(width, start, ends, count)
  end

  if algorithm.show then
    add_window(amendable(algorithm).fields())
  else
    local start, ends = Ledger.window_at(params, now)
    add(own_width, start, ends, stamp >= start and amendable(algorithm).counted_after(max(now - stamp, 0) * 1000) or 0)
  end
  if extras and extras.shorter then
    add_window(unpack(extras.shorter))
  end
  if extras and extras.grant then
    local is_running = false
    for _, period in ipairs(ledger) do
      is_running = is_running or period.ends > now
    end
    if not is_running then
      Ledger.enter(ledger, params)
    end
    for _, period in ipairs(ledger) do
      if period.ends > now then
        local tally = Ledger.tally(period, OLD_GRANT)
        tally.granted, tally.charged = extras.grant.given, extras.grant.spent
      end
    end
  end
  return ledger
end

-- What the key at `index` has under `algorithm`, for the operation's own to take in; nil if that is nothing of ours.
local function export(algorithm, index, params)
  local stamp, blocked, expires, trailer = algorithm.load(values[index], keys[index], params)
  if not (stamp and stamp > 0 and stamp < 2 ^ 53 and expires > 0) then
    return nil
  end
  local Ledger, ledger = require('ledger'), nil
  if trailer and #trailer ~= 40 then
    ledger, trailer = Ledger.read(trailer)
    if not ledger then
      return nil
    end
  end
  return {
    ledger = ledger or Merge.to_ledger(algorithm, params, stamp, require('extras').load(nil, trailer)),
    is_import = true, at = stamp, blocked_for = blocked, pending = 0, blocks = 0, lifted = 0, seen = 1,
    grant = MAX_COUNT, grant_for = (select(2, Ledger.window_at(params, now)) - stamp) * 1000,
    older_cost = 0, older_age = 0, cost = 0, age = 0,
  }
end

-- The list of what an operation has to merge. Call it before the key is loaded, since it loads others.
function Merge.gather(operation, index)
  local rare, all = operation.rare, {}
  if operation.action == 'merge' then
    local known = { ledger = rare.ledger ~= '' and require('ledger').read(rare.ledger) }
    known.at, known.blocked_for, known.grant, known.grant_for, known.pending, known.blocks, known.lifted,
      known.seen, known.older_cost, known.older_age, known.cost, known.age = unpack(rare.arguments)
    all[1] = known
  end
  rare.offsets = rare.offsets or { unpack_from('<' .. string.rep('h', #rare.others / 2), rare.others) }
  for kind = 1, #rare.offsets - 1 do
    local offset = rare.offsets[kind]
    local is_log = MODULES[kind] == 'log'
    if offset ~= 0 and (values[index + offset] or is_log and call('EXISTS', keys[index + offset]) == 1) then
      all[#all + 1] = export(require(MODULES[kind]), index + offset, operation.params)
    end
  end
  return all
end

-- Takes the higher of each lineage's tallies. Returns the highest lineage that gained, or -1.
local function join_period(ours, theirs)
  local sides, places, joined, gained = { ours, theirs }, { 1, 1 }, {}, -1
  while ours[places[1]] or theirs[places[2]] do
    -- Tallies whose lineages overlap are compared by their sums.
    local first = min((ours[places[1]] or theirs[places[2]]).first, (theirs[places[2]] or ours[places[1]]).first)
    local none = { first = first, last = first, charged = 0, refunded = 0, granted = 0 }
    local sums, last, has_grown = { none, none }, first, true
    while has_grown do
      has_grown = false
      for side = 1, 2 do
        local tally = sides[side][places[side]]
        if tally and tally.first <= last then
          sums[side], places[side] = Merge.combine(sums[side], tally), places[side] + 1
          last, has_grown = max(last, tally.last), true
        end
      end
    end
    for _, counter in ipairs(COUNTERS) do
      gained = sums[2][counter] > sums[1][counter] and last or gained
    end
    joined[#joined + 1] = Merge.combine(sums[1], sums[2], max)
  end
  for place = 1, max(#ours, #joined) do
    ours[place] = joined[place]
  end
  ours.keep_until, ours.charged_at = max(ours.keep_until, theirs.keep_until), max(ours.charged_at, theirs.charged_at)
  return gained
end

-- Raises a period to the shorter ones that were charged within it.
local function include_shorter(ledger, longer)
  local keep_until = longer.keep_until
  for _, shorter in ipairs(ledger) do
    local time = max(shorter.charged_at, shorter.start)
    if shorter.width < longer.width and longer.start <= time and time < longer.ends then
      join_period(longer, shorter)
    end
  end
  longer.keep_until = keep_until
end

-- Raises a running period, which was lost in `lineage`, to what longer ones have counted since.
local function include_longer(ledger, shorter, lineage)
  for _, longer in ipairs(ledger) do
    local holds = longer.start <= shorter.start and shorter.start < longer.ends
    -- A period that has had only refunds has no time of a charge, and those refunds are wanted.
    local is_all_earlier = longer.charged_at > 0 and longer.charged_at < shorter.start
    if longer.width > shorter.width and holds and not is_all_earlier then
      local since = { keep_until = 0, charged_at = 0 }
      for _, tally in ipairs(longer) do
        since[#since + 1] = tally.first > lineage and tally or nil
      end
      join_period(shorter, since)
    end
  end
end

-- Adds the periods that only `other` has, with none of its counts. Returns the ledger's period for each of `other`.
local function add_periods_of(ledger, other)
  local matches = {}
  for index, theirs in ipairs(other) do
    local ours
    for _, period in ipairs(ledger) do
      local both_run = max(period.start, theirs.start) <= now and now < min(period.ends, theirs.ends)
      local is_same = period.width == theirs.width and
        (period.start == theirs.start or period.ends == theirs.ends or both_run)
      ours = ours or is_same and period or nil
    end
    if not ours then
      ours = {
        width = theirs.width, start = theirs.start, ends = theirs.ends, keep_until = theirs.keep_until, charged_at = 0,
        quota = theirs.quota, told = 0,
      }
      ledger[#ledger + 1] = ours
      include_shorter(ledger, ours)
      if theirs.start <= now and now < theirs.ends then
        include_longer(ledger, ours, other.lineage)
      end
    end
    matches[index] = ours
  end
  return matches
end

-- Merges `other` into `ledger`, and returns whether that added anything.
local function join(ledger, other)
  local gained = other.reset > ledger.reset and other.reset or -1
  ledger.reset = max(ledger.reset, other.reset)
  for index, ours in ipairs(add_periods_of(ledger, other)) do
    local theirs = other[index]
    if theirs.charged_at > ours.charged_at and unpack_from('<d', theirs.quota, 17) > 0 then
      ours.quota = theirs.quota
    end
    gained = max(gained, theirs.told > ours.told and 0 or -1, join_period(ours, theirs))
    ours.told = max(ours.told, theirs.told)
  end
  if ledger.name == '' then
    ledger.name = other.name
  end
  for index = 1, gained >= 0 and #ledger or 0 do
    include_shorter(ledger, ledger[index])
  end
  if gained >= ledger.lineage then
    require('ledger').start_lineage(ledger)
  end
  if gained >= 0 and not (ledger.last_width > 0 and ledger.last_width <= other.last_width) then
    ledger.last_width = other.last_width
  end
  return gained >= 0
end

-- The sum over the ledger's longest periods.
local function longest_standing(ledger)
  local Ledger = require('ledger')
  local counted, grant_left, grant_spent, width = 0, 0, 0, 0
  for _, period in ipairs(ledger) do
    width = max(width, period.width)
  end
  for _, period in ipairs(ledger) do
    if period.width == width then
      local its_count, left, spent = Ledger.standing(period, ledger.reset)
      counted, grant_left, grant_spent = counted + its_count, grant_left + left, grant_spent + spent
    end
  end
  return counted, grant_left, grant_spent
end

-- What `ledger` has under `params`. An import brings only the period that is running.
local function standing(ledger, params, known)
  if not known.is_import then
    return longest_standing(ledger)
  end
  local Ledger = require('ledger')
  local own, _, is_new = Ledger.enter(ledger, params)
  if is_new then
    table.remove(ledger)
  end
  return Ledger.standing(own, ledger.reset)
end

-- The sum of what each period has used. A charge that counts in two periods is in it twice.
local function sum_of_periods(ledger)
  local sum = 0
  for _, period in ipairs(ledger) do
    sum = sum + require('ledger').used(period)
  end
  return sum
end

-- Whether the key was reset under another algorithm after its block under this one, and not blocked there since.
local function imports_later_reset(extras, ledger, known)
  return ledger and known.is_import and known.blocked_for == 0 and
    known.ledger.reset > max(ledger.reset, extras.order.blocked)
end

local function merge_one(params, extras, ledger, blocked, known)
  local algorithm, since = amendable(params.algorithm), max(now - known.at, 0) * 1000
  local older_age, age, grant_ends = known.older_age + since, known.age + since, known.at + known.grant_for / 1000
  local grant, raised = grant_ends > now and known.grant or 0, false
  if blocked > 0 and imports_later_reset(extras, ledger, known) then
    -- The block is lifted as of now, since nodes have seen it after the reset and would bring it back.
    blocked = extras:lift(params, blocked, serial())
  end
  local sum_before = ledger and sum_of_periods(ledger)
  if ledger and algorithm.show then
    raised = known.ledger and join(ledger, known.ledger)
  elseif ledger and known.ledger then
    add_periods_of(ledger, known.ledger)
    local counted_before, left_before, spent_before = standing(ledger, params, known)
    local longest_before = longest_standing(ledger)
    raised = join(ledger, known.ledger)
    local counted, left, spent = standing(ledger, params, known)
    -- A day that is imported may have started with a week's usage, which is counted already.
    counted = min(counted - counted_before, max(longest_standing(ledger) - longest_before, 0))
    if raised and (grant_ends > now or extras.grant) then
      -- The grant is as the ledger has it, but one that has ended does not come back.
      local had = extras.grant or { spent = 0, ends = 0 }
      spent, left = max(had.spent + spent - spent_before, 0), extras:grant_left() + left - left_before
      local they_spent = select(3, longest_standing(known.ledger))
      local kept = min(max(left, 0), extras:grant_left() + grant + they_spent)
      -- What the snapshot paid from the grant may push other charges onto the key's own quota.
      known.cost = known.cost + they_spent
      counted = counted - (left - kept)
      extras.grant = spent + kept > 0 and
        { given = spent + kept, spent = spent, from = 0, ends = max(had.ends, grant_ends) } or nil
    end
    if raised and known.is_import and not (ledger.last_width > 0 and ledger.last_width < params.width) then
      -- What only a longer period has gained is read from the ledger when that is next used.
      ledger.last_width = params.width
    end
    -- Another algorithm has no debt of its own to bring, only a count and its age.
    local most = max(counted, 0)
    algorithm.backdate_up_to(params, known.older_cost, older_age, known.is_import and most or known.cost, age, most)
    algorithm.uncharge(params, max(-counted, 0), 0)
  elseif known.seen > extras.order.reset then
    -- A grant that is there may have been spent since.
    local adds_grant = not extras.grant and grant > 0
    if adds_grant then
      extras:add_grant(grant, grant_ends)
    end
    raised = algorithm.raise(params, known.older_cost, older_age, known.cost, age) or adds_grant
  end
  -- Many nodes know of the same pending cost, so a ledger takes no more of it than the usage that this merge has added.
  local pending = ledger and min(known.pending, sum_of_periods(ledger) - sum_before) or known.pending
  if raised and pending > 0 then
    extras:add_pending(pending)
  end

  -- Of a block and its lifting, the later holds.
  local left, order = known.blocked_for - since, extras.order
  if left > blocked + 1e6 and known.seen > order.lifted then
    return extras:block(params, blocked, left, max(known.blocks - extras:block_count(), 0), known.seen), true
  elseif known.blocked_for == 0 and blocked > 0 and order.blocked > 0 and order.blocked < known.lifted then
    return extras:lift(params, blocked, known.lifted), true
  end
  return blocked, raised
end

-- Merges each of `all`. Returns what is left of the block, and whether anything changed.
function Merge.merge(params, extras, ledger, blocked, all)
  local any = false
  for _, known in ipairs(all) do
    local raised
    blocked, raised = merge_one(params, extras, ledger, blocked, known)
    any = any or raised
  end
  return blocked, any
end

return Merge
