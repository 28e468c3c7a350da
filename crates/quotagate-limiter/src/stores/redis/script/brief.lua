-- The commonest case: the counters exist, or none does, and have room for all that the batch asks. Every
-- instruction here counts, and so does every string. The rest is left to decide.lua.

local MAX_COUNTERS = 64

local scratch, used, add, time_until

-- Charges a counter that has no older charges and gains none, and returns its head and its figures.
---@param claim Claim
---@param now number
---@param total number
---@param stamp number
---@param amount number
---@return number? total Nothing if the cost does not fit.
---@return number ... The stamp and the amount, then the three figures.
local function charge_head(claim, now, total, stamp, amount)
  if not scratch then scratch, used, add, time_until = {older = 0, row = {}}, counting() end
  local c, t, cost = scratch, claim.terms, claim.cost
  c.now, c.total, c.oldest, c.stamp, c.amount = now, total, stamp, stamp, amount
  local spent = used(c, t)
  if not (spent <= claim.most_used) then return end
  local charged = add(c, t, cost)
  return c.total, c.stamp, c.amount, spent, time_until(c, t, spent + cost - 1), charged
end

-- All new rows of one shape are the same, and so are their figures.
---@param shape Shape
---@return FirstRow?
local function first_row(shape)
  local heads, names, layout, first_figures, longest = '', '', 0, {}, shape.longest
  if #shape > MAX_COUNTERS then return end
  for _, claim in ipairs(shape) do
    local id, at, cost = claim.terms.id, claim.figure, claim.cost
    ---@type number?
    local total, stamp, _, spent, reset = cost, clock, cost, 0, claim.life
    if not claim.cell then total, stamp, _, spent, reset = charge_head(claim, clock, 0, 0, 0) end
    if claim.most_used < 0 then return end ---@cast total -nil
    first_figures[at], first_figures[at + 1], first_figures[at + 2] = spent, reset, stamp
    heads, names = heads .. pack(HEAD, total, stamp, stamp, total, 0), names .. pack('<dd', id, claim.life)
    layout, longest = digest(layout, id, claim.life), math.max(longest, stamp + claim.life - clock)
  end
  local kept = keep_until(clock + longest, longest)
  local row = pack(HEADER, VERSION, #shape, layout, clock, 0, kept) .. heads .. names
  shape.first = {row = row, lasts = lifetime(kept), figures = first_figures}
  return shape.first
end

-- The claim of a shape on each counter of a row, or false. There is no match unless each claim has one.
---@param shape Shape
---@param value string
---@param count integer
---@param layout number
---@return Match?
local function match(shape, value, count, layout)
  local claims, met, found = {format = HEADER .. rep(HEAD, count)}, 0, 0
  local at = HEADER_SIZE + count * HEAD_SIZE + 1
  if count > MAX_COUNTERS or at + count * NAME_SIZE > #value + 1 then return end
  for position = 1, count do
    local id, life
    id, life, at = read('<dd', value, at)
    local claim = shape.by_id[id]
    if claim and claim.life == life then met = met + 1 end
    if not claim and id >= 0 then claims.has_others = true end
    claims[position], found = claim or false, digest(found, id, life)
  end
  if met ~= #shape or found ~= layout then return end
  shape.matches[layout] = claims
  return claims
end

-- Where a tail's live charges start, the first of their stamps, and the total without the others.
---@param value string
---@param first integer
---@param ends integer
---@param horizon number
---@param total number
---@param stamp number
---@param amount number
---@return integer? live Nothing if the tail is damaged.
---@return number ...
local function expire(value, first, ends, horizon, total, stamp, amount)
  for entry = first, ends - 1, ENTRY do
    local spent_at, spent = read('<dd', value, entry)
    if not (spent_at <= stamp and spent >= 0 and spent <= total - amount) then return end
    if spent_at > horizon then return entry, spent_at, total end
    total = total - spent
  end
  return ends, stamp, amount
end

---@return string|false|nil reply
local function charge_briefly()
  local fields, pieces = {}, {}

  -- What to write of a row, and how long it is to last.
  ---@param shape Shape
  ---@param value string
  ---@param figured integer
  ---@param is_start? boolean
  ---@return string? row, string? lasts
  local function charge_row(shape, value, figured, is_start)
    local ends, at, fields, figures = #value + 1, HEADER_SIZE + 1, fields, figures -- luacheck: ignore 431
    if ends < at then return end
    local version, count, layout, seen, lead, kept = read(HEADER, value)
    local now, claims = clock + lead, shape.matches[layout] or match(shape, value, count, layout)
    if version ~= VERSION or not (claims and now >= seen) or #claims ~= count then return end
    -- The string is copied as far as `copied`, into as many `pieces` as `piece` says.
    local copied, piece, lasts = at + count * HEAD_SIZE, 0
    local tail_at = copied + count * NAME_SIZE
    if tail_at > ends then return end
    if clock + shape.longest > kept then
      -- The counter of a budget that is gone must not stay for as long as its caller does.
      if claims.has_others then return end
      kept = keep_until(clock + shape.longest, shape.longest)
      lasts = lifetime(kept)
    end
    for position = 1, count do
      ---@type number?
      local total, oldest, stamp, amount, older, next_at = read(HEAD, value, at)
      ---@cast total -nil
      local claim, tail_end = claims[position], tail_at + older * ENTRY
      local cell = claim and claim.cell
      if cell then ---@cast claim Claim
        local cost, horizon, figure = claim.cost, now - claim.life, figured + claim.figure
        if oldest <= horizon then
          local live = tail_end ---@type number?
          if stamp <= horizon then
            total, stamp, amount = 0, now, 0
          elseif tail_end <= ends then
            live, oldest, total = expire(value, tail_at, tail_end, horizon, total, stamp, amount)
            if not live then return end
          end
          if live > tail_at then ---@cast live -nil
            pieces[piece + 1] = sub(value, copied, tail_at - 1)
            copied, piece, older = live, piece + 1, (tail_end - live) / ENTRY
          end
        end
        if not (total <= claim.most_used) then return end
        if now - now % cell <= stamp then
          amount = amount + cost
          if older == 0 then oldest = now end
        else
          pieces[piece + 1], pieces[piece + 2] = sub(value, copied, tail_end - 1), pack('<dd', stamp, amount)
          copied, piece, older, amount = tail_end, piece + 2, older + 1, cost
        end
        figures[figure] = total
        figures[figure + 1] = oldest - horizon
        figures[figure + 2] = now
        total, stamp = total + cost, now
      elseif claim then
        local figure = figured + claim.figure
        total, stamp, amount, figures[figure], figures[figure + 1], figures[figure + 2] =
          charge_head(claim, now, total, stamp, amount)
        if not total or stamp - lead + claim.life > kept then return end
        oldest = stamp
      end
      local field = position * 5
      fields[field - 4] = total
      fields[field - 3] = oldest
      fields[field - 2] = stamp
      fields[field - 1] = amount
      fields[field] = older
      at, tail_at = next_at, tail_end
    end
    lasts = lasts or piece > 0 and KEEP
    if tail_at ~= ends and (lasts or not is_start) then return end
    local heads = pack(claims.format, version, count, layout, now, lead, kept, unpack(fields, 1, count * 5))
    if not lasts then return heads end
    if piece == 2 then return heads .. pieces[1] .. pieces[2] .. sub(value, copied), lasts end
    pieces[piece + 1] = sub(value, copied)
    return join(heads, pieces, piece + 1), lasts
  end

  -- luacheck: push ignore 431 (a local is quicker than an upvalue)
  local shapes, shape_of, stored, writes, lifetimes = shapes, shape_of, stored, writes, lifetimes
  -- luacheck: pop
  ---@type integer, string|boolean|nil
  local figured, is_done = 0, true
  for index = 1, #keys do
    local shape, value, row, lasts = shapes[shape_of[index]], stored[index]
    if shape.has_slots then -- luacheck: ignore 542 (left to decide.lua)
    elseif value then
      row, lasts = charge_row(shape, value, figured, has_starts_only)
      if not row and has_starts_only then
        row, lasts = charge_row(shape, whole_row(index) --[[@as string]], figured)
      end
      if row and shape.has_fixed_share and not shares_agree(shape, figured) then return end
    else
      local first = shape.first or first_row(shape)
      if first then
        row, lasts = first.row, first.lasts
        for offset, figure in ipairs(first.figures) do figures[figured + offset] = figure end
      end
    end
    writes[index], lifetimes[index], figured, is_done = row, lasts, figured + 3 * #shape, is_done and row
  end
  return is_done and answer_together(figured)
end

local answer = may_go_together and charge_briefly()
if answer then return answer end

