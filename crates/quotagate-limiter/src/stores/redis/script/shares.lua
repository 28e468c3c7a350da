-- This node's share of a counter, as quotagate-core's stored.rs keeps it. The share of a counter `c` is
-- `c.share`: another counter of the same row.

-- luacheck: push ignore 411 (brief.lua's may be unset)
local used, add, time_until, refund, refund_newest, empty, live_charges, drained_since = counting()
-- luacheck: pop

local NEWEST = -2 ^ 63
local STAMP_SLACK = 2 * SECOND

---@param c Counter
---@param t Terms
local function align_fixed_window(c, t)
  local share = c.share --[[@as Counter]]
  if t.algorithm == FIXED then share.stamp, share.oldest = c.stamp, c.stamp end
end

-- Drops what has expired of a counter and its share.
---@param c Counter
---@param t Terms
local function expire_both(c, t)
  local share = c.share --[[@as Counter]]
  used(c, t)
  if used(share, t) > 0 and t.algorithm == FIXED and (c.total == 0 or share.stamp < c.stamp) then empty(share) end
  align_fixed_window(c, t)
end

-- Undoes a charge, and returns the units that went back.
---@param c Counter
---@param t Terms
---@param amount number
---@param stamp number
---@return number
local function give_back(c, t, amount, stamp)
  if amount <= 0 then return 0 end
  local before = used(c, t)
  if stamp == NEWEST then refund_newest(c, t, amount) else refund(c, t, amount, stamp) end
  return math.max(before - used(c, t), 0)
end

-- Undoes the charge that a claim names, and says whether the share held all of it.
---@param c Counter
---@param t Terms
---@return boolean
local function refund_both(c, t)
  local share = c.share --[[@as Counter]]
  local held = used(share, t)
  local given = give_back(share, t, t.undo, t.undo_stamp)
  if t.undo_stamp == NEWEST then
    give_back(c, t, t.undo, NEWEST)
  elseif t.algorithm == BUCKET then
    local lost = math.max(t.undo - drained_since(c, t, t.undo_stamp) - held, 0)
    give_back(c, t, t.undo - lost, t.undo_stamp)
    return lost == 0
  else
    give_back(c, t, given - give_back(c, t, given, t.undo_stamp), NEWEST)
  end
  return given == t.undo
end

-- Takes each of `taken` from the first charges that are no older than it, or else from the newest.
---@param charges Charge[]
---@param taken Charge[]
---@param slack number
---@return Charge[]
local function without(charges, taken, slack)
  local left, due, next_taken = {}, 0, 1
  for position, charge in ipairs(charges) do
    while taken[next_taken] and taken[next_taken].stamp - slack <= charge.stamp do
      due, next_taken = due + taken[next_taken].amount, next_taken + 1
    end
    local amount = math.min(charge.amount, due)
    left[position], due = {stamp = charge.stamp, amount = charge.amount - amount}, due - amount
  end
  for position = next_taken, #taken do due = due + taken[position].amount end
  for position = #left, 1, -1 do
    local amount = math.min(left[position].amount, due)
    left[position].amount, due = left[position].amount - amount, due - amount
  end
  return left
end

---@param first Charge[]
---@param second Charge[]
---@return Charge[]
local function merged(first, second)
  local charges = {unpack(first)}
  for _, charge in ipairs(second) do charges[#charges + 1] = charge end
  table.sort(charges, function(a, b) return a.stamp < b.stamp end)
  return charges
end

---@param charges Charge[]
---@param units number
---@return Charge[]
local function oldest(charges, units)
  local taken = {}
  for position, charge in ipairs(charges) do
    if units == 0 then break end
    taken[position] = {stamp = charge.stamp, amount = math.min(charge.amount, units)}
    units = units - taken[position].amount
  end
  return taken
end

---@param c Counter
---@param t Terms
---@param charges Charge[]
local function spend_in_order(c, t, charges)
  local now = c.now
  empty(c)
  for _, charge in ipairs(charges) do
    c.now = charge.stamp
    if charge.amount > 0 then add(c, t, charge.amount) end
  end
  c.now, c.row.changed = now, true
end

---@param c Counter
---@param t Terms
---@param charges Charge[]
---@param forgotten number
---@param counted number
local function replace_charges(c, t, charges, forgotten, counted)
  local share, slack = c.share --[[@as Counter]], math.min(STAMP_SLACK, t.cell)
  local old = live_charges(share)
  local new = merged(charges, oldest(without(old, charges, slack), forgotten))
  local replaced = merged(old, oldest(charges, counted))
  spend_in_order(c, t, without(merged(live_charges(c), new), replaced, slack))
  spend_in_order(share, t, new)
end

-- The node whose share of the counter `owner` a counter is, if it is one. See `share_id` in wire.rs.
---@param c Counter
---@param owner number
---@return number?
local function node_of(c, owner)
  local node = (-c.id - owner) / 2
  if c.id < 0 and node >= 0 and node < 2 ^ 32 then return node end
end

-- The part of a total that is in no share. The share under this node's `former` id counts as none.
---@param c Counter
---@param t Terms
---@param former number
---@return number
local function in_no_share(c, t, former)
  local left = used(c, t)
  for _, other in ipairs(c.row) do
    local node = node_of(other, c.id)
    if node and node ~= former and not (t.algorithm == FIXED and other.stamp < c.stamp) then
      left = left - used(other, t)
    end
  end
  return math.max(left, 0)
end

local shares_at = 9

-- Makes the share what the next one in the call says, and returns what it held before.
---@param c Counter
---@param t Terms
---@return number
local function replace_share(c, t)
  local refunded, may_be_counted, count
  refunded, may_be_counted, count, shares_at = read('<dBI4', ARGV[3], shares_at)
  local charges, spent = {}, 0
  for _ = 1, count do
    local age, amount
    age, amount, shares_at = read('<dd', ARGV[3], shares_at)
    if age < t.window then charges[#charges + 1], spent = {stamp = c.now - age, amount = amount}, spent + amount end
  end
  local share = c.share --[[@as Counter]]
  local held = used(share, t)
  local forgotten = math.max(held - spent - refunded, 0)
  local counted = 0
  if may_be_counted == 1 and spent > held then
    counted = math.min(spent - held, in_no_share(c, t, (read('<d', ARGV[3]))))
  end
  if t.algorithm == ROLLING and spent ~= held then
    replace_charges(c, t, charges, forgotten, counted)
  elseif spent > held then
    if spent - held > counted then add(c, t, spent - held - counted) end
    add(share, t, spent - held)
    local start = charges[1].stamp
    if t.algorithm == FIXED and start < c.stamp then c.stamp, c.oldest = start, start end
    align_fixed_window(c, t)
  else
    give_back(c, t, held - spent - forgotten, NEWEST)
    give_back(share, t, held - spent - forgotten, NEWEST)
  end
  return held
end

-- A row grows only when a node adds its first share, so those of departed nodes go then, and in a write-back.
---@param row Row
---@param owner number
local function drop_departed(row, owner)
  for _, c in ipairs(row) do
    local node = node_of(c, owner)
    if node and string.find(ARGV[2], pack('<d', node), 1, true) then c.total = 0 end
  end
end

