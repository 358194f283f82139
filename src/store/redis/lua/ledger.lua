-- A key's ledger: the Lua form of ledger.rs, but for its merging, which is in merge.lua.
--
-- A ledger is the list of its periods, and a period the list of its tallies. Times are microseconds since the epoch.

local HEAD, PERIOD, TALLY = '<dddd', '<dddddc24dd', '<ddddd'
local HEAD_SIZE, PERIOD_SIZE, TALLY_SIZE = 32, 80, 40
local MAX_COUNT, MAX_TALLIES, MAX_PERIODS = 2 ^ 53, 32, 64
-- The count of periods is stored below that of the name's words. A name and a quota stay packed.
local NAME_UNIT, UNKNOWN_QUOTA = 128, string.rep('\0', 24)
local min, max = math.min, math.max

local Ledger = {}

function Ledger.new()
  return { nil, lineage = serial(), reset = 0, last_width = 0, name = '' }
end


-- Returns the ledger that `bytes` start with, without the periods that have expired, and the grant that follows it if
-- one does. The ledger is nil if the bytes are not ours.
function Ledger.read(bytes)
  local size = #bytes
  if size < HEAD_SIZE then
    return nil
  end
  local lineage, reset, last_width, periods, at = unpack_from(HEAD, bytes)
  local ledger, kept = { nil, lineage = lineage, reset = reset, last_width = last_width, name = '' }, 0
  if periods >= NAME_UNIT then
    local name_end = at + (periods - periods % NAME_UNIT) / NAME_UNIT * 8
    if periods % 1 ~= 0 or name_end > size + 1 then
      return nil
    end
    ledger.name, periods, at = string.sub(bytes, at, name_end - 1), periods % NAME_UNIT, name_end
  end
  for _ = 1, periods do
    if at + PERIOD_SIZE > size + 1 then
      return nil
    end
    local width, start, ends, keep_until, charged_at, quota, told, tallies
    width, start, ends, keep_until, charged_at, quota, told, tallies, at = unpack_from(PERIOD, bytes, at)
    if not (tallies >= 0 and at + tallies * TALLY_SIZE <= size + 1) then
      return nil
    end
    local period = {
      nil, width = width, start = start, ends = ends, keep_until = keep_until, charged_at = charged_at, quota = quota,
      told = told,
    }
    for place = 1, tallies do
      local first, last, charged, refunded, granted
      first, last, charged, refunded, granted, at = unpack_from(TALLY, bytes, at)
      period[place] = { first = first, last = last, charged = charged, refunded = refunded, granted = granted }
    end
    if keep_until > now then
      kept = kept + 1
      ledger[kept] = period
    end
  end
  if at > size then
    return ledger
  end
  return size - at + 1 == 40 and ledger or nil, string.sub(bytes, at)
end

-- Returns the ledger's bytes, and the time until which it must be kept.
function Ledger.write(ledger)
  local periods, keep_until = #ledger, 0
  if periods > MAX_PERIODS then
    table.sort(ledger, function(one, other) return one.keep_until > other.keep_until end)
    periods = MAX_PERIODS
  end
  local bytes = pack(HEAD, ledger.lineage, ledger.reset, ledger.last_width, periods + #ledger.name / 8 * NAME_UNIT) ..
    ledger.name
  for index = 1, periods do
    local period = ledger[index]
    while #period > MAX_TALLIES do
      local place = period[1].first < ledger.reset and period[2].first >= ledger.reset and 2 or 1
      period[place] = require('merge').combine(period[place], table.remove(period, place + 1))
    end
    keep_until = period.keep_until > keep_until and period.keep_until or keep_until
    bytes = bytes .. pack(PERIOD, period.width, period.start, period.ends, period.keep_until, period.charged_at,
      period.quota, period.told, #period)
    for place = 1, #period do
      local tally = period[place]
      bytes = bytes .. pack(TALLY, tally.first, tally.last, tally.charged, tally.refunded, tally.granted)
    end
  end
  return bytes, keep_until
end

-- The start and the end of the window that holds `time`. A calendar's come from the node, for a few windows around
-- the present. Beyond those, windows have their usual width.
function Ledger.window_at(params, time)
  local starts, width, origin = params.starts, params.width, 0
  if starts then
    for place = 2, #starts do
      if starts[place - 1] <= time and time < starts[place] then
        return starts[place - 1], starts[place]
      end
    end
    origin = time < starts[1] and starts[1] or starts[#starts]
  end
  local into = math.fmod(time - origin, width)
  local start = time - (into < 0 and into + width or into)
  return start, start + width
end

function Ledger.new_period(params, width, start, ends)
  local keep_until = params.kind == 'fixed' and ends or ends + width
  return {
    nil, width = width, start = start, ends = ends, keep_until = keep_until, charged_at = 0, quota = UNKNOWN_QUOTA,
    told = 0,
  }
end

-- Records the quota of a request, and returns whether that changed anything.
function Ledger.apply(period, params)
  local keep_until = period.ends + params.keep_for
  if period.quota ~= params.quota or keep_until > period.keep_until then
    period.quota, period.keep_until = params.quota, max(period.keep_until, keep_until)
    return true
  end
end

-- The cost of what ran in a period, whatever was granted or reset.
function Ledger.used(period)
  local used = 0
  for _, tally in ipairs(period) do
    used = used + tally.charged - tally.refunded
  end
  return max(used, 0)
end

-- Marks a threshold as told if `amount` has been used. True only for the first who does that.
function Ledger.claim(ledger, amount, width, ends, share)
  for _, period in ipairs(ledger) do
    if period.width == width and period.ends == ends and period.told < share and Ledger.used(period) >= amount then
      period.told = share
      return true
    end
  end
end

-- The period's tally of `lineage`, which is added if it is missing.
function Ledger.tally(period, lineage)
  local place = #period
  while place > 0 and period[place].first > lineage do
    place = place - 1
  end
  if place == 0 or period[place].last < lineage then
    place = place + 1
    table.insert(period, place, { first = lineage, last = lineage, charged = 0, refunded = 0, granted = 0 })
  end
  return period[place]
end

-- What counts against the key's own quota, and what is left and spent of its grants.
local function standing(period, reset)
  local counted, left, paid = 0, 0, 0
  for place = 1, #period do
    local tally = period[place]
    if tally.first >= reset then
      local cost = tally.charged - tally.refunded
      left = left + tally.granted
      local from_grant = left > 0 and cost > 0 and min(cost, left) or 0
      counted, left, paid = counted + cost - from_grant, left - from_grant, paid + from_grant
    end
  end
  if counted < 0 then
    return 0, min(left + min(-counted, paid), MAX_COUNT), paid - min(-counted, paid)
  end
  return counted < MAX_COUNT and counted or MAX_COUNT, left < MAX_COUNT and left or MAX_COUNT, paid
end
Ledger.standing = standing

function Ledger.has_longer(ledger, params)
  for _, period in ipairs(ledger) do
    if period.width > params.period / 1000 and period.ends > now then
      return true
    end
  end
end

-- A new period, which starts with what the key has used under another quota.
local function first_period(ledger, params, width)
  local new, source, most = Ledger.new_period(params, width, Ledger.window_at(params, now)), {}, 0
  local start = new.start
  for _, old in ipairs(ledger) do
    local carries_over
    if old.width < width then
      carries_over = now < old.ends + (params.kind == 'sliding' and old.width or 0)
    elseif old.width > width then
      carries_over = params.algorithm.show and now < old.ends and old.charged_at >= start
    else
      new.start = max(new.start, old.ends)
    end
    if carries_over and standing(old, ledger.reset) >= most then
      source, most = old, standing(old, ledger.reset)
    end
  end
  new.charged_at = source.charged_at or 0
  Ledger.apply(new, params)
  for place, tally in ipairs(source) do
    new[place] = {
      first = tally.first, last = tally.last, charged = tally.charged, refunded = tally.refunded,
      granted = tally.granted,
    }
  end
  return new
end

-- Returns the period that `params` decide by, and whether its end has changed. A new one is the ledger's last, and
-- then the third result is true.
function Ledger.enter(ledger, params)
  local width, own = params.width, nil
  local ends = params.anchored and select(2, Ledger.window_at(params, now))
  for index = 1, #ledger do
    local period = ledger[index]
    if period.width == width and now < period.ends then
      local is_anchored = period.ends == ends
      if not own or (is_anchored == (own.ends == ends) and period.start >= own.start) or
        is_anchored and own.ends ~= ends then
        own = period
      end
    end
  end
  if not own then
    own = first_period(ledger, params, width)
    ledger[#ledger + 1] = own
    return own, false, true
  end
  if not ends and own.ends - now > 2 * width then
    -- Time stepped far back. The count stands, but not until that day comes again.
    ends = select(2, Ledger.window_at(params, select(2, Ledger.window_at(params, now))))
  end
  if not ends or ends == own.ends then
    return own, false
  end
  own.start, own.ends, own.keep_until = min(own.start, now), ends, own.keep_until - own.ends + ends
  return own, true
end

-- The Lua form of `read_ledger` in with_ledger.rs. Returns the key's extras, and `changed` or whether it has now.
function Ledger.show(ledger, own, params, extras, changed)
  local algorithm = params.algorithm
  local counted, grant_left, grant_spent = standing(own, ledger.reset)
  if algorithm.show then
    local last = 0
    for index = 1, params.kind == 'sliding' and #ledger or 0 do
      if ledger[index].width == own.width and ledger[index].ends == own.start then
        last = standing(ledger[index], ledger.reset)
        break
      end
    end
    algorithm.show(own.ends, own.width, counted, last)
    if extras or grant_left > 0 then
      extras = extras or require('extras').load()
      extras.grant = grant_left > 0 and { given = grant_left, spent = 0, from = 0, ends = own.ends } or nil
    end
  elseif (params.several_periods or params.kind == 'log') and ledger.last_width > 0 and ledger.last_width < own.width
  then
    if extras and extras.grant then
      -- The key may have paid from its grant what the ledger counts against the quota.
      counted = max(counted - max(min(extras.grant.spent - grant_spent, grant_left - extras:grant_left()), 0), 0)
    end
    if amendable(algorithm).raise(params, 0, 0, counted, max(now - own.charged_at, 0) * 1000) then
      ledger.last_width, changed = own.width, true
    end
  end
  return extras, changed
end

-- Adds `amount` to a counter of each period that holds `time`. `own` is the operation's period.
function Ledger.add(ledger, own, params, time, lineage, counter, amount)
  if amount == 0 then
    return
  end
  lineage = lineage > 0 and lineage < ledger.reset and ledger.reset - 1 or ledger.lineage
  local width = own.width
  if time < own.start and time < now then
    own = nil
    for _, period in ipairs(ledger) do
      own = own or period.width == width and period.start <= time and time < period.ends and period or nil
    end
    if not own then
      own = Ledger.new_period(params, width, Ledger.window_at(params, time))
      Ledger.apply(own, params)
      ledger[#ledger + 1] = own.keep_until > now and own or nil
    end
  end
  for index = 1, #ledger do
    local period = ledger[index]
    if period == own or period.width ~= width and period.start <= time and time < period.ends then
      local tally = Ledger.tally(period, lineage)
      local sum = tally[counter] + amount
      tally[counter] = sum < MAX_COUNT and sum or MAX_COUNT
      if counter == 'charged' and time > period.charged_at then
        period.charged_at = time
      end
    end
  end
end

-- Starts a lineage above all that the ledger knows of.
function Ledger.start_lineage(ledger)
  local highest = max(ledger.lineage, ledger.reset)
  for _, period in ipairs(ledger) do
    highest = max(highest, period[1] and period[#period].last or 0)
  end
  ledger.lineage = max(serial(), highest + 1)
end

return Ledger
