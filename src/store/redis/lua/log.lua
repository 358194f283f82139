-- The sliding log: the Lua form of log.rs. key_state.lua calls it.
--
-- The key is a list. Its state is at index 0, and then comes an entry for each charge, oldest first. A log's own
-- times and its period are microseconds. Other durations are nanoseconds. Indexes are passed as text, since
-- some versions of Redis would write a number in exponent form.

local format, floor, min, max = string.format, math.floor, math.min, math.max

local TAG, LAYOUT, SIZE = 0x1171, '<Hddddddd', 58
-- An entry is its time and its cost. REMOVED stands in for one until LREM takes it out.
local ENTRY, MAX_COST, REMOVED = '<dI4', 2 ^ 32 - 1, 'removed'
local MAX_LOG, MAX_ENTRIES = 100000, 200000
-- The most entries that one operation reads to find a wait, or moves, or takes out.
local MAX_WALK = 1024

-- The work that this call may still do on long logs, in entries read. It keeps the script to a few milliseconds.
-- Past it, a request is decided from what a few entries tell, and a settlement is put off to another call.
local budget = 6000

-- The stored state: the log's own time, which never steps back; how long entries are kept (0 in a new log);
-- the sum of their costs; and the newest one's time.
local time, period, total, newest
-- The key, whether it exists, and its first elements for as long as they are as they were loaded.
local key, exists, head
-- Of the entries within the operation's period: the first one's index and time, and the sum of their costs.
local first, oldest, used

local Log = { writes_itself = true }

function Log.load(_, name)
  key, head = name, redis.pcall('LRANGE', name, '0', '2')
  if head.err then
    if string.find(head.err, 'WRONGTYPE', 1, true) then return nil end
    error(head)
  end
  exists = head[1]
  if not exists then
    time, period, total, newest = 0, 0, 0, 0
    return now, 0, 0
  end
  if #exists < SIZE then return nil end
  local tag, stamp, blocked, expires
  tag, stamp, blocked, expires, time, period, total, newest = unpack_from(LAYOUT, exists)
  return tag == TAG and stamp, blocked, expires, #exists > SIZE and string.sub(exists, SIZE + 1)
end

function Log.save(blocked, expires, trailer, ttl)
  local state = pack(LAYOUT, TAG, now, blocked, expires, time, period, total, newest) .. (trailer or '')
  if exists then call('LSET', key, '0', state) else call('LPUSH', key, state) end
  if ttl then call('EXPIRE', key, ttl) end
end

local function length()
  return exists and call('LLEN', key) - 1 or 0
end

-- The time and the cost of the entry at `index`.
local function entry(index)
  budget = budget - 2
  return unpack_from(ENTRY, call('LINDEX', key, format('%d', index)))
end

-- The index of the first entry that is later than `moment`.
local function index_after(moment)
  local low, high = 1, length() + 1
  if moment >= newest then return high end
  while low < high do
    local middle = floor((low + high) / 2)
    if entry(middle) > moment then high = middle else low = middle + 1 end
  end
  return low
end

-- Walks from `from` to the first entry that is after `horizon` and brings the costs up to `enough`. Returns its
-- index, the costs before it, and its time. The time is nil if the log, the budget or `most` entries ran out.
local function walk(from, horizon, enough, most)
  local index, costs, chunk, shift, has_read = from, 0, head or {}, 1, false
  while true do
    if not chunk[index + shift] then
      if has_read and (budget <= 0 or index - from >= most) then return index, costs end
      local last = index + min(index - from + 7, 255)
      chunk, shift, has_read = call('LRANGE', key, format('%d', index), format('%d', last)), 1 - index, true
      budget = budget - #chunk
      if #chunk == 0 then return index, costs end
    end
    local at, cost = unpack_from(ENTRY, chunk[index + shift])
    if at > horizon and costs + cost >= enough then return index, costs, at end
    index, costs = index + 1, costs + cost
  end
end

local function clear()
  if exists then call('LTRIM', key, '0', '0') end
  head, total, newest, first, oldest, used = nil, 0, 0, 1, nil, 0
end

-- Finds `first` and `used` where the log also holds entries from before `horizon`.
local function count_since(horizon)
  local entries = length()
  first = index_after(horizon)
  oldest, used = first <= entries and entry(first) or nil, entries - first + 1
  if oldest and total ~= entries then
    local unread, costs = walk(first, newest, 0, MAX_ENTRIES)
    -- What the budget left unread is taken to have the average cost of all that was not read.
    used = costs
    if unread <= entries then
      used = used + math.ceil((total - costs) * (entries - unread + 1) / (entries - unread + first))
    end
  end
end

-- Drops the entries up to `horizon`, or as many as the budget allows, and returns whether there were any.
local function expire(horizon)
  local index, costs
  index, costs, oldest = walk(1, horizon, 0, 16)
  if not oldest and total == length() then
    index = index_after(horizon)
    costs, oldest = index - 1, entry(index)
  elseif not oldest then
    local more
    index, more, oldest = walk(index, horizon, 0, MAX_ENTRIES)
    costs = costs + more
  end
  if index == 1 then return false end
  -- The last entry to go stays as the place for the state.
  call('LTRIM', key, format('%d', index - 1), '-1')
  head, total = nil, total - costs
  return true
end

-- Returns whether the state must be saved, even if the operation changes nothing.
function Log.advance(params, elapsed, keeps_longer)
  local span, old_period, changed = params.period / 1000, period, false
  time = period == 0 and now or time + elapsed / 1000
  local horizon = time - (keeps_longer and period or min(period, span))
  if horizon < time - span and total > MAX_LOG and length() > MAX_LOG then
    -- No limit could use more of a longer period's entries than MAX_LOG.
    horizon = max(horizon, min(time - span, (entry(length() - MAX_LOG))))
  end
  oldest = nil
  if total > 0 and newest <= horizon then
    changed = true
    clear()
  elseif total > 0 then
    changed = expire(horizon)
  end
  period = keeps_longer and total > 0 and max(period, span) or span
  first, used = 1, total
  if total > 0 and not (oldest and oldest > time - span) then count_since(time - span) end
  return changed or exists and period ~= old_period
end

function Log.since_last_charge()
  return total > 0 and max(time - newest, 0) * 1000 or 0
end

function Log.wait(params, need)
  local excess, turn = used + need - params.burst, newest
  if excess >= used and excess > 0 then
    turn = newest + params.period / 1000
  elseif excess > 0 then
    local index, costs, at = first, 0, nil
    if excess <= 2 or total ~= length() then index, costs, at = walk(first, 0, excess, MAX_WALK) end
    -- Entries that were not read cost 1 or more, so this is never too early.
    turn = max((at or entry(min(index + excess - costs - 1, length()))) + params.period / 1000, newest)
  end
  return max(turn - time, 0) * 1000
end

-- Appends an entry, and returns whether there was room for it.
local function append(at, cost)
  if total >= MAX_ENTRIES and length() >= MAX_ENTRIES then return false end
  -- A new list starts with a place for the state.
  local packed = pack(ENTRY, at, cost)
  if exists then call('RPUSH', key, packed) else exists = call('RPUSH', key, '', packed) end
  total, newest = total + cost, at
  return true
end

-- The position is the entry's time.
function Log.spend(cost, wait)
  local position = max(newest, time + wait / 1000)
  cost = min(cost, MAX_COST)
  if cost > 0 and append(position, cost) then used, oldest = used + cost, oldest or position end
  return position
end

function Log.busy_for()
  return total > 0 and (newest + period - time) * 1000 or 0
end

function Log.usage(params)
  if not oldest then return 0, 0, 0 end
  return used, (oldest - time) * 1000 + params.period, (newest - time) * 1000 + params.period
end

function Log.puts_off(action)
  return budget <= 0 and (action == 'refund' or action == 'uncharge' or action == 'backdate' or action == 'merge')
end

-- Adds the functions that no request needs.
function Log.add_amendments()
  -- Reads the log's ends again after entries were put in or taken out.
  local function survey(params)
    if total == 0 then return clear() end
    head, newest, oldest, first, used = nil, entry(-1), entry(1), 1, total
    local horizon = time - params.period / 1000
    if oldest <= horizon then count_since(horizon) end
  end

  -- Takes `cost` out of the entries before index `ends` that are no older than `since`, newest first. Returns what
  -- they could not cover.
  local function take_out(ends, since, cost)
    local index, emptied = ends - 1, 0
    while cost > 0 and index >= 1 and emptied < MAX_WALK do
      local at, held = entry(index)
      if at < since then break end
      local taken = min(cost, held)
      call('LSET', key, format('%d', index), taken < held and pack(ENTRY, at, held - taken) or REMOVED)
      cost, total, index, emptied = cost - taken, total - taken, index - 1, emptied + (taken < held and 0 or 1)
    end
    if emptied > 0 then
      -- LREM searches from the end that the count's sign names.
      local behind = length() - index
      call('LREM', key, format('%d', ends < behind and emptied or -emptied), REMOVED)
      budget = budget - 4 * emptied - min(ends, behind) / 16
    end
    return cost
  end

  function Log.refund(params, cost, age, position, has_ledger)
    local rest = total > 0 and take_out(index_after(position), position, cost) or cost
    if rest < cost then
      survey(params)
    end
    if has_ledger then
      -- A merge may have put the cost into another entry than the one that the ticket names.
      Log.uncharge(params, rest, age)
    end
  end

  -- The age is only about right, so this starts from the nearest entry on either side.
  function Log.uncharge(params, cost, age)
    if total == 0 or cost == 0 or age >= period * 1000 then return end
    local moment = time - floor(age / 1000)
    local after = index_after(moment)
    local later_is_nearer = moment < newest and (after == 1 or entry(after) - moment < moment - entry(after - 1))
    cost = take_out(later_is_nearer and after + 1 or after, 0, cost)
    if cost > 0 then take_out(length() + 1, 0, cost) end
    survey(params)
  end

  function Log.raise(params, older_cost, older_age, cost, age)
    older_cost, cost = older_age < params.period and older_cost or 0, age < params.period and cost or 0
    local missing = max(older_cost + cost - used, 0)
    Log.backdate_up_to(params, older_cost, older_age, cost, age, missing)
    return missing > 0
  end

  function Log.backdate_up_to(params, older_cost, older_age, cost, age, most)
    Log.backdate(params, min(cost, most), age)
    Log.backdate(params, min(older_cost, max(most - cost, 0)), older_age)
  end

  function Log.counted_after(elapsed)
    return (newest + period - time) * 1000 > elapsed and total or 0
  end

  function Log.backdate(params, cost, age)
    if cost == 0 or age >= period * 1000 then return end
    local moment = time - floor(age / 1000)
    local index, entries = index_after(moment), length()
    cost = min(cost, MAX_COST)
    if index > entries then
      append(moment, cost)
    elseif entries - index >= MAX_WALK or entries >= MAX_ENTRIES then
      -- Too many entries would have to move, so the cost joins the next one, and counts a little longer.
      local at, held = entry(index)
      cost = min(cost, MAX_COST - held)
      call('LSET', key, format('%d', index), pack(ENTRY, at, held + cost))
      total = total + cost
    else
      local later = call('LRANGE', key, format('%d', index), '-1')
      call('LTRIM', key, '0', format('%d', index - 1))
      call('RPUSH', key, pack(ENTRY, moment, cost), unpack(later))
      total, budget = total + cost, budget - 2 * #later
    end
    survey(params)
  end

  function Log.reset(params)
    clear()
    period = params.period / 1000
  end
end

return Log
