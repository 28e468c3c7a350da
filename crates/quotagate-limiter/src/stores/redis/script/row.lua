-- How a subject's counters rest in their key: as one string, so that one command reads a whole batch.
--
--   header: version u8 | counters u16 | layout, seen, lead, kept
--   heads:  each counter's total, oldest, stamp, amount | older u16
--   names:  each counter's id, life
--   tails:  each counter's older charges, oldest first: stamp, amount
--
-- Numbers are packed doubles, because Lua's text keeps only 14 digits. A row's time is `lead` ahead of the
-- clock, so that it never runs back past `seen`. Its key does not expire before `kept`, by the clock.
-- `layout` is a digest of the names, so that a batch reads those of like rows once.
--
-- `stamp` and `amount` are a counter's newest charge, which lasts for `life`. `older` is the number of
-- others, and `oldest` the first stamp of all. Most charges change only the heads, which come first so
-- that they can be written alone. The id of a `concurrent` counter is odd, and that of a node's share
-- of a counter is negative.

-- luacheck: push ignore 211/unpack 211/rep 211/MAX_ARGUMENTS (clear.lua needs none of these)
local pack, read, call, unpack, sub, rep = struct.pack, struct.unpack, redis.call, unpack, string.sub, string.rep

local VERSION, HEADER, HEADER_SIZE, HEAD, HEAD_SIZE, NAME_SIZE, ENTRY = 1, '<BHdddd', 35, '<ddddH', 34, 16, 16
local SECOND, MAX_ARGUMENTS = 1000000, 1000
-- luacheck: pop

---@param layout number
---@param id number
---@param life number
---@return number
local function digest(layout, id, life) return layout * 0.618 + id + life end

-- Each new string is hashed whole, and table.concat copies byte by byte: so as few steps as can be.
---@param text string
---@param pieces string[]
---@param count integer
---@return string
local function join(text, pieces, count)
  local p = pieces
  for at = 1, count, 6 do
    for unused = count + 1, at + 5 do p[unused] = '' end
    text = text .. p[at] .. p[at + 1] .. p[at + 2] .. p[at + 3] .. p[at + 4] .. p[at + 5]
  end
  return text
end

-- The tail of an open row's counter, which is cut out only when one of its charges matters.
---@param c Counter
---@return string
local function older_charges(c)
  c.tail = c.tail or c.older > 0 and sub(c.row.value, c.tail_at, c.tail_at + c.older * ENTRY - 1) or ''
  return c.tail --[[@as string]]
end

