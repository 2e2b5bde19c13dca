-- Put before the shipped script: answers TIME from the last argument, and expires keys by it.
local simulated_now, real = tonumber(ARGV[#ARGV]), redis.call
local redis = setmetatable({}, { __index = redis })

function redis.call(command, ...)
  if command == 'TIME' then
    return { tostring(math.floor(simulated_now / 1e6)), tostring(simulated_now % 1e6) }
  elseif command == 'SET' and select(3, ...) ~= 'PX' then -- not a probe
    local key, value, mode, _, milliseconds = ...
    if milliseconds then
      real('HSET', 'expiries', key, simulated_now + milliseconds * 1000)
    else
      real('HDEL', 'expiries', key)
    end
    return real('SET', key, value, mode)
  end
  for _, key in ipairs({ ... }) do
    local expiry = real('HGET', 'expiries', key)
    if expiry and tonumber(expiry) <= simulated_now then real('DEL', key) end
  end
  return real(command, ...)
end

redis.pcall = redis.call
