-- An account has one 40-byte entry for each process with requests in flight: its writer ID, the
-- serial and the release total of its latest report, its count, and when the entry expires. So the
-- cost of a request does not depend on the counts. in_flight.rs explains the reports.
local IN_FLIGHT_LIFETIME = 30000000

-- Merges the report at `position` in the requests with the entries from `first` to `last` in
-- `bytes`. A report with serial 0 is absent. Returns the offset of the caller's entry or of an expired
-- one, if any; the other processes' total; the caller's count; whether the entry needs a write;
-- and its serial and release total.
local function merge_report(bytes, first, last, position)
  local serial, writer = read('<d', requests, position), read('<d', requests, 2)
  local offset, other_count, count, last_serial, last_released, expires = nil, 0, 0, 0, nil, 0
  for index = first, last, 40 do
    local entry_writer, entry_serial, entry_released, entry_count, entry_expires = read('<ddddd', bytes, index)
    if entry_expires <= now then
      offset = offset or index
    elseif entry_writer == writer then
      offset, last_serial, last_released, count, expires = index, entry_serial, entry_released, entry_count, entry_expires
    else
      other_count = other_count + entry_count
    end
  end
  if serial == 0 or serial < last_serial then return offset, other_count, count, false, last_serial, last_released end
  local released, held, pending = read('<ddd', requests, position + 8)
  local merged = count - math.max(released - (last_released or released), 0)
  merged = math.max(math.min(merged, held + pending), held)
  -- After any report, a count above 0 has at least 25 s left.
  local needs_write = merged ~= count or merged > 0 and expires < now + IN_FLIGHT_LIFETIME - 5000000
    or released ~= (last_released or released)
  return offset, other_count, merged, needs_write, serial, released
end

local function pack_entry(serial, released, count)
  return pack('<c0dddd', requests:sub(2, 9), serial, released, count, now + IN_FLIGHT_LIFETIME)
end

