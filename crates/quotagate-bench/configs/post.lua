-- Follows load.lua. Posts the file BENCH_BODY. With BENCH_KEY_PREFIX each request has a key of its own.

function init()
    wrk.method = "POST"
    wrk.body = assert(io.open(os.getenv("BENCH_BODY") --[[@as string]])):read("*a")
    local prefix, count = os.getenv("BENCH_KEY_PREFIX"), 0
    if prefix then
        wrk.headers["Idempotency-Key"] = "@"
        local head, tail = wrk.format():match("^(.-)@(.*)$")
        request = function()
            count = count + 1
            return head .. prefix .. count .. tail
        end
    end
end
