-- Clears subjects' counters, but for the slots of requests in flight.
for _, key in ipairs(KEYS) do
  local fields = redis.pcall('HKEYS', key)
  if fields.err then redis.call('DEL', key) end
  for _, field in ipairs(fields) do
    if not string.find(field, '/concurrent%+?$') then redis.call('HDEL', key, field) end
  end
end
