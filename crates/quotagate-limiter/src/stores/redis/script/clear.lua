-- Clears subjects' counters, but for the slots of requests in flight.

for _, key in ipairs(KEYS) do
  local row = open(call('MGET', key)[1])
  for _, c in ipairs(row) do
    if c.id % 2 == 0 then c.total = 0 end
  end
  row.reshaped = true
  local value = close(row)
  if value == '' then call('DEL', key) else call('SET', key, value, 'KEEPTTL') end
end
