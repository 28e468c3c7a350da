---@meta
-- The scripts' tables. Times are in microseconds, and row.lua explains what is stored.

---@class (exact) Terms How a counter is to be counted and charged.
---@field id number
---@field owner number|false For this node's share of a counter, that counter's id.
---@field algorithm integer
---@field mode integer
---@field window number
---@field limit number
---@field capacity number
---@field cost number
---@field ends number When the calendar's period ends, by the clock.
---@field undo number What to refund first.
---@field undo_stamp number The charge to refund, or NEWEST.
---@field life number How long a charge can matter.
---@field cell number Rolling charges within one span of this length are merged.

---@class (exact) Claim What the whole batch asks of one counter.
---@field terms Terms
---@field cost number
---@field life number
---@field most_used number The most that may be spent already, if the cost is to fit.
---@field figure integer Where its three figures start among its row's.
---@field cell number|false False unless the window rolls.

---@class (exact) Shape The claims on one row.
---@field [integer] Claim
---@field by_id table<number, Claim>
---@field matches table<number, Match> By layout.
---@field longest number The longest life of a claim.
---@field shares integer How many of them are this node's shares.
---@field has_fixed_share? boolean Whether one of those is of a fixed window.
---@field has_slots? boolean Whether a claim is `concurrent`.
---@field start_ends? string How far to read of a long row.
---@field first? FirstRow

---@class (exact) Match A shape's claims, in the order of a stored row's counters.
---@field [integer] Claim|false
---@field format string Packs the header and the heads.
---@field has_others? boolean Whether a counter that is no share has no claim.

---@class (exact) FirstRow What a shape makes of an absent key.
---@field row string
---@field lasts string
---@field figures number[]

---@class (exact) Row
---@field [integer] Counter
---@field value string As it was read.
---@field now number
---@field lead number
---@field kept number
---@field changed boolean
---@field reshaped boolean

---@class (exact) Counter
---@field id number
---@field life number
---@field total number
---@field oldest number
---@field stamp number
---@field amount number
---@field older number
---@field tail string|false False until `older_charges` cuts it out.
---@field tail_at integer|false False for a counter that was not stored.
---@field row Row
---@field now number
---@field terms Terms|false False if the batch has no claim on it.
---@field share Counter|false This node's share of it, if the budget is a long-term one.

---@class (exact) Charge
---@field stamp number
---@field amount number
