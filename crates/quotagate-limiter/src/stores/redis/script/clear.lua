-- Clears subjects' counters, but for the slots of requests in flight.

local time = call('TIME')
for _, key in ipairs(KEYS) do
  local row = open(call('MGET', key)[1], time[1] * SECOND + time[2])
  for _, c in ipairs(row) do
    if c.id % 2 == 0 then c.total = 0 end
  end
  row.reshaped = true
  local value = close(row)
  if value == '' then call('DEL', key) else call('SET', key, value, 'KEEPTTL') end
end
