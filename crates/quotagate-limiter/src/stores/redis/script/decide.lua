-- Decides a batch of requests, each all or nothing, on counters of any kind.

local ENFORCE, ATTEMPT, OBSERVE, OVERDRAW, PEEK, PARTIAL = 0, 1, 2, 3, 4, 5
local FITS, REFUND_MISSED = 1, 2

-- Opens a key's row, and adds the counters that its shape names to `counters`.
---@param index integer
---@param counters Counter[]
---@return Row
local function load(index, counters)
  local row, shape = open(whole_row(index), clock), shapes[shape_of[index]]
  local loaded, by_id, found = #counters, shape.by_id, {}
  for position = 1, #row do
    local claim = by_id[row[position].id]
    if claim then found[claim] = row[position] end
  end
  for position = 1, #shape do
    local claim = shape[position]
    local t = claim.terms
    if t.owner and (not found[claim] or #ARGV[3] > 8) then drop_departed(row, t.owner) end
    local c = found[claim] or new_counter(row, t.id, 0, 0, 0, 0, 0, 0, false)
    c.terms, counters[loaded + position], found[claim] = t, c, c
    if t.owner then found[by_id[t.owner]].share = c end
  end
  return row
end

-- Notes what to write of a row, and whether its key must last longer.
---@param index integer
---@param row Row
local function stage(index, row)
  local needed, longest = row.kept > clock and row.kept or clock, nil
  for position = 1, #row do
    local c = row[position]
    local t = c.terms
    if t and c.total > 0 then
      if c.life ~= t.life then c.life, row.changed, row.reshaped = t.life, true, true end
      local ends = c.stamp - row.lead + t.life
      if ends > needed then needed, longest = ends, t.life end
    end
  end
  if longest then row.kept, row.changed, row.reshaped = keep_until(needed, longest), true, true end
  local value, is_whole
  if row.changed then value, is_whole = close(row) end
  writes[index], lifetimes[index] = value, is_whole and (longest and lifetime(row.kept) or KEEP)
end

-- Most batches fit whole, and then one charge a counter does for all of their requests.
---@return string? reply
local function decide_together()
  local figured = 0
  for index = 1, #keys do
    local shape = shapes[shape_of[index]]
    if not writes[index] then
      local counters = {}
      local row = load(index, counters)
      for position, claim in ipairs(shape) do
        local c, t, sum, figure = counters[position], claim.terms, claim.cost, figured + claim.figure
        local spent = used(c, t)
        if spent > claim.most_used then return end
        local stamp = add(c, t, sum)
        figures[figure], figures[figure + 1], figures[figure + 2] = spent, time_until(c, t, spent + sum - 1), stamp
      end
      if shape.has_fixed_share and not shares_agree(shape, figured) then return end
      stage(index, row)
    end
    figured = figured + 3 * #shape
  end
  return answer_together(figured)
end

---@return string reply
local function decide_in_turn()
  local rows, counters = {}, {}
  for index = 1, #keys do rows[index] = load(index, counters) end
  local replies, replied = {pack('<dB', clock, clock > deadline and LATE or IN_TURN)}, 1
  local claim_counter, claim_terms, claim_used, claim_flags, claim_held = {}, {}, {}, {}, {}
  for _ = 1, request_count do
    local perishable, refused, has_shares, count
    perishable, refused, has_shares, count, cursor = read('<BBBI4', input, cursor)
    -- A server that was frozen must not charge requests that were decided without it long ago.
    if perishable == 1 and clock > deadline then cursor, count = cursor + 8 * count, 0 end
    local admitted = refused == 0
    for index = 1, count do
      local c, t
      c, t, cursor = read('<I4I4', input, cursor)
      c, t = counters[c], terms[t]
      claim_flags[index] = 0
      if c.share then
        expire_both(c, t)
        if has_shares == 1 then claim_held[index] = replace_share(c, t) end
        if t.undo > 0 and not refund_both(c, t) then claim_flags[index] = REFUND_MISSED end
      elseif t.undo > 0 then
        give_back(c, t, t.undo, t.undo_stamp)
      end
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
        granted = math.min(cost, capacity - spent)
      end
      if granted > 0 then stamp, spent = add(c, t, granted), spent + granted else granted = 0 end
      if granted > 0 and c.share then
        add(c.share --[[@as Counter]], t, granted)
        align_fixed_window(c, t)
      end
      local target = (spent < capacity and spent or capacity) - 1
      local waits = mode == PEEK or not admitted and mode <= ATTEMPT
      if waits and cost > 0 and cost <= capacity and cost > capacity - spent then
        target = capacity - cost
      end
      replied = replied + 1
      if has_shares == 1 then granted = claim_held[index] end
      local flags = claim_flags[index] + (fits and FITS or 0)
      replies[replied] = pack('<Bdddd', flags, granted, spent, time_until(c, t, target), stamp)
    end
  end
  for index, row in ipairs(rows) do stage(index, row) end
  write()
  return table.concat(replies)
end

return may_go_together and decide_together() or decide_in_turn()
