-- wrk's script. Its arguments are the paths to request in turn.

function init(paths)
    wrk.path = paths[1]
    if #paths == 1 then
        return -- Without a `request` function wrk never calls Lua under load.
    end
    local requests, turn = {}, 0
    for index, path in ipairs(paths) do
        requests[index] = wrk.format(nil, path)
    end
    request = function()
        turn = turn % #requests + 1
        return requests[turn]
    end
end

function done(summary, latency)
    local errors = summary.errors
    local lost = errors.connect + errors.read + errors.write + errors.timeout
    print(string.format("totals %.0f %.0f %.0f %.0f %.0f",
        summary.requests, errors.status, lost, summary.duration, latency:percentile(99)))
end
