-- Reads a batch of requests, as wire.rs lays it out, and the rows that it names.

local ROLLING, FIXED, CALENDAR, BUCKET, CONCURRENT = 0, 1, 2, 3, 4
local IN_TURN, LATE, TOGETHER = 0, 1, 2
local CELLS = 60

local time = call('TIME')
local clock = time[1] * SECOND + time[2]
local keys, input = KEYS, ARGV[1]
local deadline, has_sums, term_count, shape_count, request_count, cursor = read('<dBI4I4I4', input)

---@type Terms[]
local terms = {}
for index = 1, term_count do
  local id, owner, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp
  id, owner, algorithm, mode, window, limit, capacity, cost, ends, next_ends, undo, undo_stamp, cursor =
    read('<ddBBdddddddd', input, cursor)
  if ends <= clock then ends = next_ends end
  if ends <= clock or ends > clock + 2 * window then ends = clock + window end
  -- A bucket owes no more than its burst and one window's worth.
  local life = algorithm == BUCKET and math.min(math.ceil((capacity + limit) * window / limit), 2 ^ 52) or window
  terms[index] = {
    id = id, algorithm = algorithm, mode = mode, window = window, limit = limit, capacity = capacity,
    cost = cost, ends = ends, undo = undo, undo_stamp = undo_stamp, life = life,
    cell = math.max(math.floor(window / CELLS), 1), owner = id < 0 and owner,
  }
end

-- A shape lists what the whole batch asks of each of a row's counters.
---@type Shape[]
local shapes = {}
for index = 1, shape_count do
  local shape, count = {by_id = {}, matches = {}, longest = 0, shares = 0}
  count, cursor = read('<I4', input, cursor)
  for position = 1, count do
    local t, cost
    t, cost, cursor = read('<I4d', input, cursor)
    t = terms[t]
    shape[position] = {
      terms = t, cost = cost, life = t.life, most_used = t.capacity - cost, figure = 3 * position - 2,
      cell = t.algorithm == ROLLING and t.cell,
    }
    shape.by_id[t.id] = shape[position]
    if t.algorithm == CONCURRENT then shape.has_slots = true end
    if t.owner then shape.shares = shape.shares + 1 end
    if t.owner and t.algorithm == FIXED then shape.has_fixed_share = true end
    if t.life > shape.longest then shape.longest = t.life end
  end
  shapes[index] = shape
end

-- Lua passes only so many arguments in one call, so `some` is asked for a long list in pieces.
---@generic T
---@param count integer
---@param some fun(first: integer, last: integer): T[]
---@return T[]
local function gather(count, some)
  if count == 0 then return {} end
  local list = some(1, math.min(count, MAX_ARGUMENTS))
  for first = MAX_ARGUMENTS + 1, count, MAX_ARGUMENTS do
    for offset, value in ipairs(some(first, math.min(count, first + MAX_ARGUMENTS - 1))) do
      list[first + offset - 1] = value
    end
  end
  return list
end

local shape_of = gather(#keys, function(first, last)
  return {read('<' .. rep('I', last - first + 1), input, cursor + 4 * first - 4)}
end)
cursor = cursor + 4 * #keys

-- Past this length, a call for each row's start costs less than one for all rows whole, so that a full
-- counter costs little more than a fresh one. One row speaks for the batch.
local LONG_ROW = 600
local may_go_together = has_sums == 1 and clock <= deadline
local has_starts_only = may_go_together and (tonumber(redis.pcall('STRLEN', keys[#keys])) or 0) > LONG_ROW

---@type (string|false)[]
local stored = {}
if has_starts_only then
  for index = 1, #keys do
    local shape = shapes[shape_of[index]]
    -- There is room for another budget's counter, and for two other nodes' shares.
    shape.start_ends = shape.start_ends
      or tostring(HEADER_SIZE + (#shape + 1 + 2 * shape.shares) * (HEAD_SIZE + NAME_SIZE))
    local start = redis.pcall('GETRANGE', keys[index], '0', shape.start_ends)
    stored[index] = #start > 0 and start
  end
else
  stored = gather(#keys, function(first, last) return call('MGET', unpack(keys, first, last)) end)
end

-- Unlike GET, this takes a key of another type for an absent one.
---@param index integer
---@return string|false
local function whole_row(index)
  if has_starts_only then return call('MGET', keys[index])[1] end
  return stored[index]
end

-- Nothing is written until every request is decided: the batch may yet have to be taken in turn. What
-- is to be written of a key is its heads alone, or else the whole row, with a new lifetime or KEEP.
---@type (string|nil)[], (string|false|nil)[]
local writes, lifetimes, KEEP = {}, {}, 'KEEPTTL'

-- The slack lets most charges leave a key's expiry alone.
---@param needed number
---@param life number
---@return number
local function keep_until(needed, life)
  return needed + math.max(life / CELLS, SECOND)
end

local lifetime_texts = {}
---@param kept number
---@return string milliseconds
local function lifetime(kept)
  local text = lifetime_texts[kept] or string.format('%.0f', (kept - clock) / 1000 + 1)
  lifetime_texts[kept] = text
  return text
end

local function write()
  for index = 1, #keys do
    local value, lasts = writes[index], lifetimes[index]
    if not value then -- luacheck: ignore 542 (nothing to write)
    elseif not lasts then
      call('SETRANGE', keys[index], '0', value)
    elseif value == '' then
      call('DEL', keys[index])
    elseif lasts == KEEP then
      call('SET', keys[index], value, KEEP)
    else
      call('SET', keys[index], value, 'PX', lasts)
    end
  end
end

-- For a batch that fits whole: each counter's `used` before its sum was charged, its reset and its stamp.
---@type number[]
local figures = {}

-- Whether each share of a fixed window started with its total. If not, it must be charged in turn.
---@param shape Shape
---@param figured integer
---@return boolean
local function shares_agree(shape, figured)
  for _, claim in ipairs(shape) do
    local t = claim.terms
    if t.owner and t.algorithm == FIXED
      and figures[figured + claim.figure + 2] ~= figures[figured + shape.by_id[t.owner].figure + 2] then
      return false
    end
  end
  return true
end

---@param figured integer
---@return string
local function answer_together(figured)
  write()
  local reply = pack('<dB', clock, TOGETHER)
  for first = 1, figured, MAX_ARGUMENTS do
    local count = math.min(figured - first + 1, MAX_ARGUMENTS)
    reply = reply .. pack('<' .. rep('d', count), unpack(figures, first, first + count - 1))
  end
  return reply
end

