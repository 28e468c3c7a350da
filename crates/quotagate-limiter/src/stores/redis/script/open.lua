-- Rows as tables, for everything but the commonest case.

---@param row Row
---@param id number
---@param life number
---@param total number
---@param oldest number
---@param stamp number
---@param amount number
---@param older integer
---@param tail_at integer|false
---@return Counter
local function new_counter(row, id, life, total, oldest, stamp, amount, older, tail_at)
  local c = {
    id = id, life = life, total = total, oldest = oldest, stamp = stamp, amount = amount, older = older,
    tail = false, tail_at = tail_at, row = row, now = row.now, terms = false, share = false,
  }
  row[#row + 1] = c
  return c
end

-- A row is `reshaped` when more than its heads have changed.
---@param value string
---@param now number
---@param lead number
---@param kept number
---@param changed boolean
---@return Row
local function new_row(value, now, lead, kept, changed)
  return {value = value, now = now, lead = lead, kept = kept, changed = changed, reshaped = false}
end

---@param value string|false
---@param present number
---@return Row|false|nil
local function sound_row(value, present)
  if not value or #value < HEADER_SIZE then return end
  local version, count, layout, seen, lead, kept, at = read(HEADER, value)
  local name_at = at + count * HEAD_SIZE
  local tail_at, found = name_at + count * NAME_SIZE, 0
  if not (version == VERSION and tail_at <= #value + 1 and seen < 2 ^ 53 and lead >= 0 and lead <= seen) then return end
  local now = present + lead < seen and seen or present + lead
  local row = new_row(value, now, now - present, kept, present + lead < seen)
  for _ = 1, count do
    local total, oldest, stamp, amount, older, id, life
    total, oldest, stamp, amount, older, at = read(HEAD, value, at)
    id, life, name_at = read('<dd', value, name_at)
    -- A stamp may lie ahead, as a long month's does, but not so far as to lock its caller out.
    if not (amount >= 0 and amount <= total and total <= 2 ^ 53 and oldest < 2 ^ 53 and stamp <= seen + life) then
      return
    end
    new_counter(row, id, life, total, oldest, stamp, amount, older, tail_at)
    tail_at, found = tail_at + older * ENTRY, digest(found, id, life)
  end
  return found == layout and tail_at == #value + 1 and row
end

-- The counters of a row, in a list. One that is absent, damaged or foreign has none.
---@param value string|false
---@param present number
---@return Row
local function open(value, present)
  return sound_row(value, present) or new_row('', present, 0, 0, false)
end

-- What to write of a row, and whether that is all of it. It leaves out the counters that are empty or have
-- expired, and is '' if none is left.
---@param row Row
---@return string value, boolean is_whole
local function close(row)
  local pieces, count, layout, now = {}, 0, 0, row.now
  for position = 1, #row do
    local c = row[position]
    if c.total > 0 and c.stamp + c.life > now then
      count, layout = count + 1, digest(layout, c.id, c.life)
      row[count], pieces[count] = c, pack(HEAD, c.total, c.oldest, c.stamp, c.amount, c.older)
    elseif c.tail_at then
      row.reshaped = true
    end
  end
  if count == 0 then return '', true end
  local header = pack(HEADER, VERSION, count, layout, now, row.lead, row.kept)
  if not row.reshaped then return join(header, pieces, count), false end
  for position = 1, count do pieces[count + position] = pack('<dd', row[position].id, row[position].life) end
  for position = 1, count do pieces[2 * count + position] = older_charges(row[position]) end
  return join(header, pieces, 3 * count), true
end

