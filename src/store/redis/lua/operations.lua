-- Decodes the operations that codec/pack.rs has packed into ARGV[1].

local batch = ARGV[1]

-- The params and the operations that have been read, by their offset in the batch.
local decoded = {}

-- Reads `count` doubles. Returns them, and where the next field starts.
local function read_list(count, at)
  local list = { unpack_from('<' .. string.rep('d', count), batch, at) }
  return list, table.remove(list)
end

-- The Lua form of params.rs. `blocks` is the length of a key's first block and of its repeats, and `starts`
-- the starts of a calendar's windows around the present. Each is nil if the rule has none.
local function read_params(offset)
  local module, kind, burst, interval, period, warm_up, quota, keep_for, flags, block_count, start_count, at =
    unpack_from('<ssddddc24dBBB', batch, offset)
  local params = {
    algorithm = require(module), kind = kind, burst = burst, interval = interval, period = period, warm_up = warm_up,
    width = math.floor(period / 1000), quota = quota, keep_for = keep_for,
  }
  if flags > 0 then
    params.counts_responses, params.several_periods = flags % 2 == 1, flags % 4 >= 2
    params.anchored, params.keeps_ledger = flags % 8 >= 4, flags % 16 >= 8
    params.is_billed = flags >= 16
  end
  if block_count > 0 then
    params.blocks, at = read_list(block_count, at)
  end
  if start_count > 0 then
    params.starts = read_list(start_count, at)
  end
  decoded[offset] = params
  return params
end

-- The Lua form of operation.rs. What few operations have is in `rare`:
--
--   companion, receipt  lead from a key's index in KEYS to the keys that go with it, and are 0 if those are not named
--   others              the same for its key under each algorithm, packed; empty unless a node first meets the key
--   number, previous    a settlement's own number, and that of the one which must have run before it
--   keep_for            the seconds for which its receipt is kept
--   text                the key's, if it is to be kept beside a block
--   name                the key's, packed, if its ledger may lack that
--   ledger, arguments   the action's
local function read_operation(offset)
  local params, action, keeps_longer, cost, need, max_wait, has_rare, at = unpack_from('<I4sBdddB', batch, offset)
  local operation = {
    params = decoded[params] or read_params(params), action = action, keeps_longer = keeps_longer == 1,
    cost = cost, need = need, max_wait = max_wait,
  }
  if has_rare == 1 then
    local companion, receipt, number, previous, keep_for, others, text, name, ledger, count, rest =
      unpack_from('<hhddsBc0Hc0Hc0I4c0B', batch, at)
    operation.rare = {
      companion = companion, receipt = receipt, number = number, previous = previous, keep_for = keep_for,
      others = others, text = text ~= '' and text, name = name, ledger = ledger,
      arguments = count > 0 and read_list(count, rest),
    }
  end
  decoded[offset] = operation
  return operation
end
