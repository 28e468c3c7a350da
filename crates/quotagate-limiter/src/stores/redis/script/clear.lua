-- Clears subjects' counters and their shares, but for the slots of requests in flight, and counts them.

local time = call('TIME')
local cleared = 0
for _, key in ipairs(KEYS) do
  local row = open(call('MGET', key)[1], time[1] * SECOND + time[2])
  for _, c in ipairs(row) do
    if c.id % 2 == 0 then
      if c.id >= 0 and c.total > 0 and c.stamp + c.life > row.now then cleared = cleared + 1 end
      c.total = 0
    end
  end
  row.reshaped = true
  local value = close(row)
  if value == '' then call('DEL', key) else call('SET', key, value, 'KEEPTTL') end
end
return cleared
