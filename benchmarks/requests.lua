-- For wrk: sends the requests of a file in turn. A line is a path, or a path, a tab and a body to post.
-- The mode "invent" gives every request a chip of its own, and "close" a connection of its own.

local requests, sent, mode = {}, 0, ""

function init(args)
  mode = args[2]
  wrk.headers["Accept-Encoding"] = "gzip"
  if mode == "close" then wrk.headers["Connection"] = "close" end
  if args[1] == "" then
    requests[1] = wrk.format()
    return
  end
  for line in io.lines(args[1]) do
    local path, body = line:match("^([^\t]*)\t?(.*)$")
    requests[#requests + 1] = body == "" and wrk.format("GET", path) or wrk.format("POST", path, nil, body)
  end
  -- Each run goes on from where the last one ended.
  local place = io.open(args[1] .. ".place")
  sent = place and place:read("*n") or 0
  file = args[1]
end

function request()
  sent = sent + 1
  total = sent
  local next = requests[sent % #requests + 1]
  return mode == "invent" and (next:gsub("chip=", "chip=" .. sent .. "x", 1)) or next
end

local threads = {}

function setup(thread)
  threads[1] = thread
end

function done(summary, latency)
  local file, errors = threads[1]:get("file"), summary.errors
  if file then
    local place = io.open(file .. ".place", "w")
    place:write(threads[1]:get("total"))
    place:close()
  end
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(table.concat({"result", summary.requests, summary.duration, summary.bytes, latency:percentile(99), failed}, " "))
end
