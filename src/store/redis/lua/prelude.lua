-- A script is this file, the files of the algorithms that a batch uses, and account.lua.
-- Each algorithm is the Lua form of the Rust file of the same name under src/algorithm.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, unpack_from, call = struct.pack, struct.unpack, redis.call

-- Microseconds since the epoch. Durations are nanoseconds, as in Rust.
local now
-- The key in hand, and the pace that it is checked under.
local key, kind, calendar, burst, span, warm_up
-- The key's state. Each algorithm says what it keeps in these.
local a, b, c, d, e

local meters = {}

-- Some versions of Redis would write a large number in exponent form.
local function digits(number)
  return string.format('%.0f', number)
end

-- A command's reply, or nothing if the key holds another type.
local function try(...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not string.find(reply.err, 'WRONGTYPE', 1, true) then error(reply) end
end
