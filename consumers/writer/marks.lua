-- The operations of marks.py. ARGV holds the operation, the seconds that a mark lasts, and the
-- marks, joined. `find` returns the last 14 bytes of each mark that is set.
--
-- KEYS[1]:P:N is the set of the marks that were set in period P, and whose first byte gives N. A
-- call to Redis costs more than a mark in it does, so the sets are few. Redis serves nobody while it
-- frees one, so those of a period expire one after another, when they are no longer read.
local MARK_BYTES, SETS, PERIODS = 16, 64, 4

local seconds, marks, time = tonumber(ARGV[2]), ARGV[3], redis.call('TIME')
local period = math.floor((time[1] + time[2] / 1e6) * PERIODS / seconds)

local sets, byte, sub = {}, string.byte, string.sub
for at = 1, #marks, MARK_BYTES do
  local number = byte(marks, at) % SETS
  local own = sets[number] or {}
  -- With 14 bytes, a member just fits an allocation of 16.
  sets[number], own[#own + 1] = own, sub(marks, at + 2, at + MARK_BYTES - 1)
end

local found = {}
for number, own in pairs(sets) do
  if ARGV[1] == 'find' then
    for earlier = period - PERIODS, period do
      local key = string.format('%s:%d:%d', KEYS[1], earlier, number)
      local are_set = redis.call('SMISMEMBER', key, unpack(own))
      for i = 1, #own do
        if are_set[i] == 1 then found[#found + 1] = own[i] end
      end
    end
  else
    local key = string.format('%s:%d:%d', KEYS[1], period, number)
    redis.call('SADD', key, unpack(own))
    local length = seconds / PERIODS
    local left = (period + 1) * length - time[1] + number * math.min(1, length / SETS)
    redis.call('EXPIRE', key, math.ceil(left) + seconds)
  end
end
return found
