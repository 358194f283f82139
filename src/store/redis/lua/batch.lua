-- Runs one call's jobs, and returns a reply for each operation. codec/call.rs packs ARGV[1], and codec/reply.rs reads
-- the replies. This file ends the script.
--
-- A job is one operation on one key, or a group of them that pass or fail together. A run is jobs in a row that
-- differ only in their keys. It has a member for each operation of a job: where that operation is packed, the first
-- job's index in KEYS, and the step to the next job's.

local MEMBER = '<I4Hh'
local replies, replied = { false }, 0

local at = unpack_from('<I4', batch)
while at <= #batch do
  local jobs, times, size, offset, index, step
  jobs, times, size, at = unpack_from('<HHH', batch, at)

  if size == 1 then
    offset, index, step, at = unpack_from(MEMBER, batch, at)
    local operation = decoded[offset] or read_operation(offset)
    local action = operation.action
    for job = replied + 1, replied + jobs do
      replies[job], index = apply(operation, index, action, times), index + step
    end
    replied = replied + jobs
  else
    local members = {}
    for place = 1, size do
      offset, index, step, at = unpack_from(MEMBER, batch, at)
      local operation = decoded[offset] or read_operation(offset)
      members[place] = {
        operation = operation, index = index - step, step = step, value = false, ttl = false,
        probe = operation.action == 'peek' and 'peek' or 'probe',
      }
    end
    for _ = 1, jobs do
      -- First nothing is charged. Each member is probed, or taken with its write held back.
      local all_pass = true
      for place = 1, size do
        local member, passes = members[place]
        local operation = member.operation
        member.index = member.index + member.step
        replies[replied + place], passes, member.value, member.ttl =
          apply(operation, member.index, member.probe, 1, all_pass and operation.action == 'take')
        all_pass = all_pass and passes
      end
      for place = 1, size do
        local member = members[place]
        if all_pass and member.value then
          if not write(member.index, member.value, member.ttl) then replies[replied + place] = FOREIGN end
        elseif all_pass or member.value then
          local action = all_pass and member.operation.action or 'probe'
          replies[replied + place] = apply(member.operation, member.index, action, 1)
        end
      end
      replied = replied + size
    end
  end
end
return replied == 1 and replies[1] or table.concat(replies)
