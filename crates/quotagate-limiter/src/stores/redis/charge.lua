-- Decides a batch of requests, each all or nothing. The counting is that of quotagate-core's counter.
--
-- A key is a hash of one subject's counters, and ARGV[1] is laid out in wire.rs. Numbers travel and rest
-- as packed doubles, because Lua's text keeps only 14 digits. A counter's field holds its totals and its
-- newest charge. Its older charges are in a second field, which is read only when one of them matters,
-- so a full counter costs what a fresh one does.

local pack, read, call = struct.pack, struct.unpack, redis.call
local floor, ceil, min, max, sub = math.floor, math.ceil, math.min, math.max, string.sub

local ROLLING, FIXED, CALENDAR, BUCKET, CONCURRENT = 0, 1, 2, 3, 4
local ENFORCE, ATTEMPT, OBSERVE, OVERDRAW, PEEK, PARTIAL = 0, 1, 2, 3, 4, 5
local VERSION, HEAD, HEAD_SIZE, ENTRY = 1, '<Bdddddddd', 65, 16
local SECOND, CELLS, MAX_TOTAL, NEWEST = 1000000, 60, 2 ^ 53, -2 ^ 63

local time = call('TIME')
local clock = time[1] * SECOND + time[2]
local input = ARGV[1]
local deadline, term_count, request_count, at = read('<dI4I4', input)

local terms = {}
for index = 1, term_count do
  local field, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp
  field, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp, at =
    read('<I4c0BBdddddddd', input, at)
  if ends <= clock then ends = next_ends end
  if ends <= clock or ends > clock + 2 * window then ends = clock + window end
  terms[index] = {
    field = field, algorithm = algorithm, mode = mode, window = window, limit = limit, capacity = capacity,
    cost = cost, ends = ends, undo = undo, undo_stamp = undo_stamp, cell = max(floor(window / CELLS), 1),
  }
end

-- `stamp` and `amount` are the newest charge, `older` is the number of others, and `oldest` the first
-- stamp of all. A counter's time is `lead` ahead of the clock, so that it never runs backwards.
local function decode(key, term, value)
  local version, total, oldest, stamp, amount, older, seen, lead, sum
  if value and #value == HEAD_SIZE then
    version, total, oldest, stamp, amount, older, seen, lead, sum = read(HEAD, value)
  end
  if version ~= VERSION or sum ~= total + oldest + stamp + amount + older + seen + lead then
    total, oldest, stamp, amount, older, seen, lead = 0, 0, 0, 0, 0, 0, 0
  end
  local stepped_back = clock + lead < seen
  if stepped_back then lead = seen - clock end
  return {
    key = key, term = term, total = total, oldest = oldest, stamp = stamp, amount = amount, older = older,
    now = clock + lead, changed = stepped_back,
  }
end

-- The field with the empty name says until when the key is kept, once negated as a check.
local counters, loaded, kept_until, last_counter, foreign = {}, 0, {}, {}, {}
local fields, owners = {''}, {}
for index = 1, #KEYS do
  local key, count, term = KEYS[index]
  count, at = read('<I4', input, at)
  for position = 1, count do
    term, at = read('<I4', input, at)
    owners[position] = terms[term]
    fields[position + 1] = terms[term].field
  end
  local values = redis.pcall('HMGET', key, unpack(fields, 1, count + 1))
  if values.err then
    if not string.find(values.err, 'WRONGTYPE') then return values end
    values, foreign[index] = {}, true
  end
  local kept = 0
  if values[1] then
    local stated, negated = 0, 1
    if #values[1] == 16 then stated, negated = read('<dd', values[1]) end
    kept = stated == -negated and stated or clock + call('PTTL', key) * 1000
  end
  for position = 1, count do
    counters[loaded + position] = decode(key, owners[position], values[position + 1])
  end
  loaded = loaded + count
  kept_until[index], last_counter[index] = kept, loaded
end

local function older_charges(c)
  if not c.tail then
    c.tail = c.older > 0 and call('HGET', c.key, c.term.field .. '+') or ''
    if #c.tail ~= c.older * ENTRY then
      c.tail, c.older, c.tail_changed = pack('<dd', c.oldest, c.total - c.amount), 1, true
    end
  end
  return c.tail
end

-- A damaged charge is kept within what the counter's own field vouches for.
local function older_charge(c, position)
  local stamp, amount = read('<dd', c.tail, position)
  if not (stamp >= c.oldest and stamp <= c.stamp) then stamp = c.stamp end
  if not (amount >= 0 and amount <= c.total - c.amount) then amount = 0 end
  return stamp, floor(amount)
end

local function set_older_charges(c, tail)
  c.tail, c.older, c.tail_changed = tail, #tail / ENTRY, true
  if c.older == 0 then c.total, c.oldest = c.amount, c.stamp else c.oldest = older_charge(c, 1) end
end

local function empty(c)
  if c.older > 0 then set_older_charges(c, '') end
  c.total, c.amount = 0, 0
end

local function drained_since(c, t, stamp) return floor(max(c.now - stamp, 0) * t.limit / t.window) end
local function time_to_drain(t, units) return min(ceil(units * t.window / t.limit), 2 ^ 61) end
local function owed(c, t) return min(c.amount, t.capacity + t.limit) end

-- Drops what has expired, and says how much is still spent.
local function used(c, t)
  if c.total == 0 then return 0 end
  if t.algorithm == BUCKET then
    local left = owed(c, t) - drained_since(c, t, c.stamp)
    if left > 0 then return left end
    empty(c)
  elseif c.oldest + t.window <= c.now then
    if c.stamp + t.window <= c.now then
      empty(c)
    else
      local tail, position = older_charges(c), 1
      while position < #tail do
        local stamp, amount = older_charge(c, position)
        if stamp + t.window > c.now then break end
        c.total, position = c.total - amount, position + ENTRY
      end
      set_older_charges(c, sub(tail, position))
    end
  end
  return c.total
end

-- How long until no more than `target` is spent.
local function time_until(c, t, target)
  if c.total == 0 then return 0 end
  if t.algorithm == CONCURRENT then return SECOND end
  if t.algorithm == BUCKET then
    return max(c.stamp + time_to_drain(t, max(owed(c, t) - target, 0)) - c.now, 0)
  end
  local left, last = c.total, c.stamp
  if left - 1 <= target then
    last = c.oldest
  elseif c.amount <= target then
    for position = 1, #older_charges(c), ENTRY do
      local stamp, amount = older_charge(c, position)
      left = left - amount
      if left <= target then last = stamp break end
    end
  end
  return max(last + t.window - c.now, 0)
end

-- Spends `amount`, and returns the stamp that a refund must name.
local function add(c, t, amount)
  local algorithm, stamp = t.algorithm, c.now
  if algorithm == CALENDAR then
    stamp = stamp + (t.ends - clock) - t.window
  elseif algorithm == CONCURRENT then
    stamp = stamp - stamp % t.cell
  end
  amount = min(amount, MAX_TOTAL - c.total)
  c.changed = true
  if c.total == 0 then
    c.total, c.oldest, c.stamp, c.amount = amount, stamp, stamp, amount
    return stamp
  end
  if algorithm == BUCKET then
    local debt = owed(c, t)
    local drained = min(drained_since(c, t, c.stamp), debt)
    c.stamp, c.amount = c.stamp + time_to_drain(t, drained), debt - drained + amount
    c.total = c.amount
    return stamp
  end
  if algorithm == FIXED or algorithm == CALENDAR or stamp <= c.stamp then
    c.amount = c.amount + amount
  elseif stamp - stamp % t.cell <= c.stamp then
    c.stamp, c.amount = stamp, c.amount + amount
    if c.older == 0 then c.oldest = stamp end
  else
    c.tail = older_charges(c) .. pack('<dd', c.stamp, c.amount)
    c.older, c.tail_changed, c.stamp, c.amount = c.older + 1, true, stamp, amount
  end
  c.total = c.total + amount
  return c.stamp
end

local function holds(t, held, stamp)
  return held == stamp or t.algorithm == ROLLING and held > stamp and held - held % t.cell <= stamp
end

-- Undoes a charge, as far as it has not expired. No later charge gains from it.
local function refund(c, t, amount, stamp)
  if used(c, t) == 0 then return end
  if t.algorithm == BUCKET then amount = max(amount - drained_since(c, t, stamp), 0) end
  if t.algorithm == BUCKET or holds(t, c.stamp, stamp) then
    amount = min(amount, c.amount)
    c.total, c.amount, c.changed = c.total - amount, c.amount - amount, true
    if c.amount == 0 and c.older > 0 then
      local tail = older_charges(c)
      c.stamp, c.amount = older_charge(c, #tail - ENTRY + 1)
      set_older_charges(c, sub(tail, 1, -ENTRY - 1))
    end
    return
  end
  local tail = older_charges(c)
  for position = 1, #tail, ENTRY do
    local held_stamp, held = older_charge(c, position)
    if holds(t, held_stamp, stamp) then
      amount = min(amount, held)
      local rest = held > amount and pack('<dd', held_stamp, held - amount) or ''
      c.total, c.changed = c.total - amount, true
      return set_older_charges(c, sub(tail, 1, position - 1) .. rest .. sub(tail, position + ENTRY))
    end
  end
end

local function refund_newest(c, t, due)
  for _ = 0, c.older do
    if due <= 0 or used(c, t) == 0 then return end
    local amount = min(due, c.amount)
    refund(c, t, amount, t.algorithm == BUCKET and c.now or c.stamp)
    due = due - amount
  end
end

local replies, replied = {pack('<dB', clock, clock > deadline and 1 or 0)}, 1
local claim_counter, claim_terms, claim_used = {}, {}, {}
for _ = 1, request_count do
  local perishable, refused, count
  perishable, refused, count, at = read('<BBI4', input, at)
  -- A server that was frozen must not charge requests that were decided without it long ago.
  if perishable == 1 and clock > deadline then at, count = at + 8 * count, 0 end
  local admitted = refused == 0
  for index = 1, count do
    local c, t
    c, t, at = read('<I4I4', input, at)
    c, t = counters[c], terms[t]
    if t.undo > 0 then (t.undo_stamp == NEWEST and refund_newest or refund)(c, t, t.undo, t.undo_stamp) end
    local spent = used(c, t)
    if t.mode <= ATTEMPT and t.cost > 0 and t.cost > t.capacity - spent then admitted = false end
    claim_counter[index], claim_terms[index], claim_used[index] = c, t, spent
  end
  for index = 1, count do
    local c, t, spent = claim_counter[index], claim_terms[index], claim_used[index]
    local mode, cost, capacity, granted, stamp = t.mode, t.cost, t.capacity, 0, 0
    local fits = cost == 0 or cost <= capacity - spent
    if fits and (mode == ATTEMPT or admitted and (mode == ENFORCE or mode == OBSERVE)) or mode == OVERDRAW then
      granted = cost
    elseif mode == PARTIAL and admitted then
      granted = min(cost, capacity - spent)
    end
    if granted > 0 then stamp, spent = add(c, t, granted), spent + granted else granted = 0 end
    local target = (spent < capacity and spent or capacity) - 1
    local waits = mode == PEEK or not admitted and mode <= ATTEMPT
    if waits and cost > 0 and cost <= capacity and cost > capacity - spent then
      target = capacity - cost
    end
    replied = replied + 1
    replies[replied] = pack('<Bdddd', fits and 1 or 0, granted, spent, time_until(c, t, target), stamp)
  end
end

local first, writes = 1, {}
for index = 1, #KEYS do
  local key, count, needed, slack = KEYS[index], 0, 0, 0
  for position = first, last_counter[index] do
    local c = counters[position]
    local t, lead = c.term, c.now - clock
    if c.total > 0 then
      -- A bucket's debt lasts as long as its figure makes it.
      local ends = c.stamp - lead + (t.algorithm == BUCKET and time_to_drain(t, owed(c, t)) or t.window)
      if ends > needed then needed, slack = ends, t.cell end
      if c.changed then
        local total, oldest, stamp, amount, older, now = c.total, c.oldest, c.stamp, c.amount, c.older, c.now
        local sum = total + oldest + stamp + amount + older + now + lead
        writes[count + 1] = t.field
        writes[count + 2] = pack(HEAD, VERSION, total, oldest, stamp, amount, older, now, lead, sum)
        count = count + 2
        if c.tail_changed then
          writes[count + 1], writes[count + 2], count = t.field .. '+', c.tail, count + 2
        end
      end
    elseif c.changed and not foreign[index] then
      call('HDEL', key, t.field, t.field .. '+')
    end
  end
  first = last_counter[index] + 1
  -- The slack lets most charges leave the expiry alone.
  local prolong = needed > max(kept_until[index], clock)
  if prolong then
    needed = needed + max(slack, SECOND)
    writes[count + 1], writes[count + 2], count = '', pack('<dd', needed, -needed), count + 2
  end
  if count > 0 then
    if foreign[index] then call('DEL', key) end
    call('HSET', key, unpack(writes, 1, count))
    if prolong then call('PEXPIRE', key, string.format('%.0f', (needed - clock) / 1000 + 1)) end
  end
end

return table.concat(replies)
