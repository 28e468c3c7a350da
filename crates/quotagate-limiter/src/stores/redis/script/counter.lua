-- The counting of quotagate-core's counter: `c` is a counter of an open row, and `t` the terms of a claim.
-- A script makes its functions anew in each call, so these are made only for a batch that needs them.

local function counting()
  local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
  local MAX_TOTAL = 2 ^ 53

  -- A damaged charge is kept within what the counter's head vouches for.
  ---@param c Counter
  ---@param position integer
  ---@return number stamp, number amount
  local function older_charge(c, position)
    local stamp, amount = read('<dd', c.tail, position)
    if not (stamp >= c.oldest and stamp <= c.stamp) then stamp = c.stamp end
    if not (amount >= 0 and amount <= c.total - c.amount) then amount = 0 end
    return stamp, floor(amount)
  end

  ---@param c Counter
  ---@param tail string
  local function set_older_charges(c, tail)
    c.tail, c.older, c.row.reshaped = tail, #tail / ENTRY, true
    if c.older == 0 then c.total, c.oldest = c.amount, c.stamp else c.oldest = older_charge(c, 1) end
  end

  ---@param c Counter
  local function empty(c)
    if c.older > 0 then set_older_charges(c, '') end
    c.total, c.amount = 0, 0
  end

  ---@param c Counter
  ---@param t Terms
  ---@param stamp number
  ---@return number units
  local function drained_since(c, t, stamp) return floor(max(c.now - stamp, 0) * t.limit / t.window) end

  ---@param t Terms
  ---@param units number
  ---@return number
  local function time_to_drain(t, units) return min(ceil(units * t.window / t.limit), 2 ^ 61) end

  ---@param c Counter
  ---@param t Terms
  ---@return number units
  local function owed(c, t) return min(c.amount, t.capacity + t.limit) end

  -- Drops what has expired, and says how much is still spent.
  ---@param c Counter
  ---@param t Terms
  ---@return number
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
  ---@param c Counter
  ---@param t Terms
  ---@param target number
  ---@return number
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
  ---@param c Counter
  ---@param t Terms
  ---@param amount number
  ---@return number
  local function add(c, t, amount)
    local algorithm, stamp = t.algorithm, c.now
    if algorithm == CALENDAR then
      stamp = stamp + (t.ends - clock) - t.window
    elseif algorithm == CONCURRENT then
      stamp = stamp - stamp % t.cell
    end
    if amount > MAX_TOTAL - c.total then amount = MAX_TOTAL - c.total end
    c.row.changed = true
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
      c.older, c.row.reshaped, c.stamp, c.amount = c.older + 1, true, stamp, amount
    end
    c.total = c.total + amount
    return c.stamp
  end

  ---@param t Terms
  ---@param held number
  ---@param stamp number
  ---@return boolean
  local function holds(t, held, stamp)
    if t.algorithm == FIXED or t.algorithm == CALENDAR then return held <= stamp end
    return held == stamp or t.algorithm == ROLLING and held > stamp and held - held % t.cell <= stamp
  end

  -- Undoes a charge, as far as it has not expired. No later charge gains from it.
  ---@param c Counter
  ---@param t Terms
  ---@param amount number
  ---@param stamp number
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
    -- Under a window that a reload has lengthened, several charges can hold it. It is in the first of them.
    local tail = stamp < c.stamp and older_charges(c) or ''
    for position = 1, #tail, ENTRY do
      local held_stamp, held = older_charge(c, position)
      if holds(t, held_stamp, stamp) then
        amount = min(amount, held)
        local rest = held > amount and pack('<dd', held_stamp, held - amount) or ''
        c.total, c.row.changed = c.total - amount, true
        return set_older_charges(c, sub(tail, 1, position - 1) .. rest .. sub(tail, position + ENTRY))
      end
    end
    if t.algorithm == BUCKET or holds(t, c.stamp, stamp) then
      amount = min(amount, c.amount)
      c.total, c.amount, c.row.changed = c.total - amount, c.amount - amount, true
      if c.amount == 0 and c.older > 0 then
        tail = older_charges(c)
        c.stamp, c.amount = older_charge(c, #tail - ENTRY + 1)
        set_older_charges(c, sub(tail, 1, -ENTRY - 1))
      end
    end
  end

  ---@param c Counter
  ---@param t Terms
  ---@param due number
  local function refund_newest(c, t, due)
    for _ = 0, c.older do
      if due <= 0 or used(c, t) == 0 then return end
      local amount = min(due, c.amount)
      refund(c, t, amount, t.algorithm == BUCKET and c.now or c.stamp)
      due = due - amount
    end
  end

  -- A sliding window's charges, oldest first. Call `used` first.
  ---@param c Counter
  ---@return Charge[]
  local function live_charges(c)
    local charges = {}
    for position = 1, #older_charges(c), ENTRY do
      local stamp, amount = older_charge(c, position)
      charges[#charges + 1] = {stamp = stamp, amount = amount}
    end
    if c.amount > 0 then charges[#charges + 1] = {stamp = c.stamp, amount = c.amount} end
    return charges
  end

  return used, add, time_until, refund, refund_newest, empty, live_charges, drained_since
end

