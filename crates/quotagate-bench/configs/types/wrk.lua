---@meta
-- What wrk gives a script.

---@class (exact) Wrk
---@field method string
---@field path string
---@field headers table<string, string>
---@field body? string
---@field format fun(method?: string, path?: string): string

---@type Wrk
wrk = nil

---@class (exact) Summary
---@field requests integer
---@field duration integer In microseconds.
---@field errors {connect: integer, read: integer, write: integer, status: integer, timeout: integer}

---@class (exact) Latency
---@field percentile fun(self: Latency, percent: number): integer In microseconds.
