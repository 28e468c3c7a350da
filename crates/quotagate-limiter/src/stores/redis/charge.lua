-- Decides a batch of requests, each all or nothing. The counting is that of quotagate-core's counter.
--
-- A key is a hash of one subject's counters, and ARGV[1] is laid out in wire.rs. Numbers travel and rest
-- as packed doubles, because Lua's text keeps only 14 digits. A counter's field holds its totals and its
-- newest charge. Its older charges are in a second field, which is read only when one of them matters,
-- so a full counter costs what a fresh one does. A hash stays in one piece of memory while no value is
-- over 64 bytes, so the first field must not grow past that.

local pack, read, call, try, unpack = struct.pack, struct.unpack, redis.call, redis.pcall, unpack
local floor, ceil, min, max, sub = math.floor, math.ceil, math.min, math.max, string.sub

local ROLLING, FIXED, CALENDAR, BUCKET, CONCURRENT = 0, 1, 2, 3, 4
local ENFORCE, ATTEMPT, OBSERVE, OVERDRAW, PEEK, PARTIAL = 0, 1, 2, 3, 4, 5
local IN_TURN, LATE, TOGETHER = 0, 1, 2
local VERSION, HEAD, HEAD_SIZE, ENTRY = 1, '<BddddHdddI5', 64, 16
local SECOND, CELLS, MAX_TOTAL, NEWEST = 1000000, 60, 2 ^ 53, -2 ^ 63
local MAX_KEPT, MAX_ARGUMENTS = 2 ^ 40 - 1, 1000

local time = call('TIME')
local clock = time[1] * SECOND + time[2]
local keys, input = KEYS, ARGV[1]
local deadline, has_sums, term_count, shape_count, request_count, at = read('<dBI4I4I4', input)

local terms = {}
for index = 1, term_count do
  local field, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp
  field, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp, at =
    read('<I4c0BBdddddddd', input, at)
  if ends <= clock then ends = next_ends end
  if ends <= clock or ends > clock + 2 * window then ends = clock + window end
  local cell = max(floor(window / CELLS), 1)
  terms[index] = {
    field = field, algorithm = algorithm, mode = mode, window = window, limit = limit, capacity = capacity,
    cost = cost, ends = ends, undo = undo, undo_stamp = undo_stamp, cell = cell,
    cell_start = clock - clock % cell, tail_field = field .. '+',
  }
end

local shapes = {}
for index = 1, shape_count do
  local owners, fields, sums, count, term = {}, {}, {}
  count, at = read('<I4', input, at)
  for position = 1, count do
    term, sums[position], at = read('<I4d', input, at)
    owners[position], fields[position] = terms[term], terms[term].field
  end
  shapes[index] = {terms = owners, fields = fields, sums = sums}
end

local shape_of, stored, foreign = {}, {}, {}
for index = 1, #keys do
  local shape
  shape, at = read('<I4', input, at)
  shape = shapes[shape]
  local values = try('HMGET', keys[index], unpack(shape.fields))
  if values.err then
    if not string.find(values.err, 'WRONGTYPE') then return values end
    values, foreign[index] = {}, true
  end
  shape_of[index], stored[index] = shape, values
end

local function new_counter()
  return {
    key = false, term = false, total = 0, oldest = 0, stamp = 0, amount = 0, older = 0, now = 0, kept = 0,
    changed = false, tail = false, tail_changed = false,
  }
end

-- `stamp` and `amount` are the newest charge, `older` is the number of others, and `oldest` the first
-- stamp of all. A counter's time is `lead` ahead of the clock, so that it never runs backwards. Its key
-- does not expire before the second `kept`.
local function decode(c, key, term, value)
  local version, total, oldest, stamp, amount, older, seen, lead, sum, kept
  if value and #value == HEAD_SIZE then
    version, total, oldest, stamp, amount, older, seen, lead, sum, kept = read(HEAD, value)
  end
  if version ~= VERSION or sum ~= total + oldest + stamp + amount + older + seen + lead + kept then
    total, oldest, stamp, amount, older, seen, lead, kept = 0, 0, 0, 0, 0, 0, 0, 0
  end
  local now = clock + lead
  local stepped_back = now < seen
  if stepped_back then now = seen end
  c.total, c.oldest, c.stamp, c.amount, c.older = total, oldest, stamp, amount, older
  c.key, c.term, c.now, c.kept = key, term, now, kept
  c.changed, c.tail, c.tail_changed = stepped_back, false, false
  return c
end

local function older_charges(c)
  if not c.tail then
    c.tail = c.older > 0 and call('HGET', c.key, c.term.tail_field) or ''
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
  local wait = last + t.window - c.now
  return wait > 0 and wait or 0
end

-- Spends `amount`, and returns the stamp that a refund must name.
local function add(c, t, amount)
  local algorithm, stamp = t.algorithm, c.now
  if algorithm == CALENDAR then
    stamp = stamp + (t.ends - clock) - t.window
  elseif algorithm == CONCURRENT then
    stamp = stamp - stamp % t.cell
  end
  if amount > MAX_TOTAL - c.total then amount = MAX_TOTAL - c.total end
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
  if t.algorithm == BUCKET then
    local drained = drained_since(c, t, stamp)
    amount = max(amount - drained, 0)
    if amount > 0 and amount < c.amount then
      c.stamp = c.stamp + max(c.now - stamp - time_to_drain(t, drained), 0)
      if c.stamp > c.now then c.stamp, amount = c.stamp - time_to_drain(t, 1), amount - 1 end
    end
  end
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

-- Nothing is written until every request is decided: the batch may yet have to be taken in turn.
local writes, written, last_write, expiries = {}, 0, {}, {}

-- Notes what to write of a key's counters, and whether the key must last longer.
local function stage(index, counters, first, last)
  local needed, slack, kept = 0, 0, 0
  for position = first, last do
    local c = counters[position]
    local t = c.term
    if c.kept > kept then kept = c.kept end
    if c.total > 0 then
      -- A bucket's debt lasts as long as its figure makes it.
      local life = t.algorithm == BUCKET and time_to_drain(t, owed(c, t)) or t.window
      local ends = c.stamp - (c.now - clock) + life
      if ends > needed then needed, slack = ends, t.cell end
    end
  end
  if needed > kept * SECOND and needed > clock then
    -- The slack lets most charges leave the expiry alone. Other counters may have set a later one.
    local left = foreign[index] and 0 or call('PTTL', keys[index]) * 1000
    kept = ceil((needed + slack) / SECOND)
    if clock + left >= kept * SECOND then
      kept = min(floor((clock + left) / SECOND), MAX_KEPT)
    else
      expiries[index] = string.format('%.0f', (kept * SECOND - clock) / 1000 + 1)
      kept = min(kept, MAX_KEPT)
    end
  end
  local count = written
  for position = first, last do
    local c = counters[position]
    local t, total = c.term, c.total
    if c.changed and total > 0 then
      local oldest, stamp, amount, older, now = c.oldest, c.stamp, c.amount, c.older, c.now
      local lead = now - clock
      local sum = total + oldest + stamp + amount + older + now + lead + kept
      writes[count + 1] = t.field
      writes[count + 2] = pack(HEAD, VERSION, total, oldest, stamp, amount, older, now, lead, sum, kept)
      count = count + 2
      if c.tail_changed then
        writes[count + 1], writes[count + 2], count = t.tail_field, c.tail, count + 2
      end
    elseif c.changed and not foreign[index] then
      -- Only a batch that was taken in turn, and so is final, leaves a counter empty.
      call('HDEL', c.key, t.field, t.tail_field)
    end
  end
  written, last_write[index] = count, count
end

-- Each counter's `used` before its sum was charged, its reset and its stamp.
local figures, figured = {}, 0

-- The commonest case, without tables or calls: a key's counters are rolling ones that have room and
-- nothing to expire, and it lasts long enough. Otherwise this returns false, having noted nothing.
local function charge_briefly(index, owners, sums, values)
  local writes, figures, count, last, now = writes, figures, written, figured, clock
  for position = 1, #owners do
    local t, value, cost = owners[position], values[position], sums[position]
    if t.algorithm ~= ROLLING or not value or #value ~= HEAD_SIZE then return false end
    local version, total, oldest, stamp, amount, older, seen, lead, sum, kept = read(HEAD, value)
    local window = t.window
    if version ~= VERSION or sum ~= total + oldest + stamp + amount + older + seen + lead + kept
      or lead ~= 0 or now < seen or oldest + window <= now or now + window > kept * SECOND
      or cost > t.capacity - total then
      return false
    end
    if t.cell_start <= stamp then
      amount = amount + cost
      if older == 0 then oldest = now end
    else
      local tail = older > 0 and call('HGET', keys[index], t.tail_field) or ''
      if #tail ~= older * ENTRY then return false end
      writes[count + 1], writes[count + 2] = t.tail_field, tail .. pack('<dd', stamp, amount)
      count, older, amount = count + 2, older + 1, cost
    end
    figures[last + 1], figures[last + 2], figures[last + 3] = total, oldest + window - now, now
    total = total + cost
    sum = total + oldest + now + amount + older + now + kept
    writes[count + 1] = t.field
    writes[count + 2] = pack(HEAD, VERSION, total, oldest, now, amount, older, now, 0, sum, kept)
    count, last = count + 2, last + 3
  end
  written, figured, last_write[index] = count, last, count
  return true
end

-- Most batches fit whole, and then one charge a counter does for all of their requests.
local function decide_together()
  local counters = {}
  for index = 1, #keys do
    local shape, values = shape_of[index], stored[index]
    local owners, sums = shape.terms, shape.sums
    if not charge_briefly(index, owners, sums, values) then
      for position = 1, #owners do
        local c, t, sum = counters[position] or new_counter(), owners[position], sums[position]
        local spent = used(decode(c, keys[index], t, values[position]), t)
        if sum > t.capacity - spent then return end
        local stamp = add(c, t, sum)
        figures[figured + 1], figures[figured + 2] = spent, time_until(c, t, spent + sum - 1)
        figures[figured + 3], figured, counters[position] = stamp, figured + 3, c
      end
      stage(index, counters, 1, #owners)
    end
  end
  local replies = {pack('<dB', clock, TOGETHER)}
  for first = 1, figured, MAX_ARGUMENTS do
    local count = min(figured - first + 1, MAX_ARGUMENTS)
    replies[#replies + 1] = pack('<' .. string.rep('d', count), unpack(figures, first, first + count - 1))
  end
  return replies
end

local function decide_in_turn()
  local counters, loaded = {}, 0
  for index = 1, #keys do
    local owners, values = shape_of[index].terms, stored[index]
    for position = 1, #owners do
      counters[loaded + position] = decode(new_counter(), keys[index], owners[position], values[position])
    end
    loaded = loaded + #owners
  end
  local replies, replied = {pack('<dB', clock, clock > deadline and LATE or IN_TURN)}, 1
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
      if fits and (mode == ATTEMPT or admitted and (mode == ENFORCE or mode == OBSERVE))
        or mode == OVERDRAW then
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
  written, expiries, loaded = 0, {}, 0
  for index = 1, #keys do
    local count = #shape_of[index].terms
    stage(index, counters, loaded + 1, loaded + count)
    loaded = loaded + count
  end
  return replies
end

local replies = has_sums == 1 and clock <= deadline and decide_together() or decide_in_turn()

local first = 1
for index = 1, #keys do
  local key, last = keys[index], last_write[index]
  if last >= first then
    if foreign[index] then call('DEL', key) end
    call('HSET', key, unpack(writes, first, last))
    first = last + 1
  end
  if expiries[index] then call('PEXPIRE', key, expiries[index]) end
end

return table.concat(replies)
