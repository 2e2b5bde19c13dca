-- The script decides one request for each of KEYS, in order, at one reading of the server's clock.
-- Times are microseconds since the Unix epoch. Numbers travel packed, never as text.
-- wire.rs joins the files, packs the requests and reads the replies. ARGV[1] holds a flag, the
-- caller's writer ID and the requests. The later arguments are their plans.
local pack, read, call, requests = struct.pack, struct.unpack, redis.call, ARGV[1]
local DONE_WITHOUT_VERSION = '\104\0\0\0\0\0\0\0\0'

-- With the flag, the call fails unless the ACL allows every command that a later one may need.
if requests:byte() == 1 and redis.acl_check_cmd then
  local key = KEYS[1]
  for _, command in ipairs({ { 'set', key, '' }, { 'setrange', key, '0', '' }, { 'exists', key }, { 'eval', '', '0' } }) do
    local is_known, is_allowed = pcall(redis.acl_check_cmd, unpack(command))
    if is_known and not is_allowed then return { err = 'NOPERM the ACL user needs +' .. command[1] } end
  end
end

local time = redis.pcall('TIME')
if time.err then return { err = 'NOTIME ' .. time.err } end
local now = time[1] * 1000000 + time[2]

-- Stores a value that is needed until `recovers`. It is kept somewhat longer, so that most later
-- writes can leave its expiry alone. MGET shows a key of another type as missing, so a missing key
-- is only ever created with NX. Returns whether it was stored.
local function store(key, exists, signature, recovers, rest)
  local mode = exists and 'XX' or 'NX'
  if recovers == 1 / 0 then return call('SET', key, pack('<c15dc0', signature, recovers, rest), mode) end
  local needed = recovers > now and (recovers - now) / 1000 or 0
  local milliseconds = math.ceil(needed + (needed < 14400000 and needed / 4 or 3600000) + 10000)
  local value = pack('<c15dc0', signature, now + milliseconds * 1000, rest)
  return call('SET', key, value, mode, 'PX', string.format('%d', milliseconds))
end

