-- Lists the live nodes. ARGV[1] stays on the list for ARGV[2] milliseconds, or leaves it if that is 0.
local time = redis.call('TIME')
local now, lease = time[1] * 1000 + math.floor(time[2] / 1000), tonumber(ARGV[2])
---@param number number
---@return string
local function text(number) return string.format('%.0f', number) end

local kind = redis.call('TYPE', KEYS[1]).ok
if kind ~= 'zset' and kind ~= 'none' then redis.call('DEL', KEYS[1]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', text(now))
-- Entries from before the clock stepped back.
redis.call('ZREMRANGEBYSCORE', KEYS[1], text(now + 60000), '+inf')
if lease == 0 then
  redis.call('ZREM', KEYS[1], ARGV[1])
else
  redis.call('ZADD', KEYS[1], text(now + lease), ARGV[1])
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return redis.call('ZRANGE', KEYS[1], 0, -1)
