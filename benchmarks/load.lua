-- For wrk: send the bodies FOLDER/0 to FOLDER/COUNT-1 in turn, and print the totals as JSON.
local requests, sent, threads = {}, 0, 0

function setup(thread)
  thread:set("number", threads)
  threads = threads + 1
end

function init(args)
  local folder, count = args[1], tonumber(args[2])
  for index = 1, count do
    local file = assert(io.open(folder .. "/" .. (index - 1), "rb"))
    requests[index] = wrk.format("POST", nil, nil, file:read("*a"))
    file:close()
  end
  -- Threads that started at the same body would send equal shapes in step.
  math.randomseed(number)
  sent = math.random(count)
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "us": %d, "refused": %d, "broken": %d, "p50": %d, "p99": %d}',
    summary.requests, summary.duration, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50), latency:percentile(99)))
end
