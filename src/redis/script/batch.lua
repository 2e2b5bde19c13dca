-- Most requests are a grant on a known key or an in-flight report, which change only numbers at
-- fixed offsets in its value. Those are handled here. Any other goes to `decide`, whose functions
-- are not even defined until then.
local GRANT, CAPPED_GRANT, REPORT = 1, 2, 3
local keys, position = KEYS, 10
local values, replies, plans, decide = call('MGET', unpack(keys)), { pack('<d', now) }, {}, nil

for number = 1, #keys do
  local key, value, start = keys[number], values[number], position
  local path, is_repeated, plan_index, cost
  path, is_repeated, plan_index, position, cost = read('<BBBI4xd', requests, start)
  if is_repeated == 1 then value = call('MGET', key)[1] end
  local plan = plans[plan_index]
  if not plan then
    local packed = ARGV[plan_index]
    plan = { read(packed:sub(2, packed:byte() + 1), packed, packed:byte() + 2) }
    plans[plan_index] = plan
  end

  local count, reply = plan[2], nil
  if path > 0 and value and #value > 32 + 40 * count then
    local signature, expiry, blocked, at, used, ends, refunded_total, generation = read('<c15ddxddddd', value)
    local is_eligible, recovers, entry_offset, entry = signature == plan[1] and blocked <= now, 0, nil, nil
    if is_eligible and path ~= GRANT then
      -- The value's last byte is 1 if its in-flight entries are all in the trailer.
      local entry_count, marker = read('<I2B', value, #value - 2)
      local other_count, own_count, _, serial, released
      if marker == 1 then
        entry_offset, other_count, own_count, _, serial, released =
          merge_report(value, #value - 2 - 40 * entry_count, #value - 3, position - 32)
      end
      if entry_offset then
        if path == CAPPED_GRANT then own_count = own_count + 1 end
        if own_count > 0 then recovers = now + IN_FLIGHT_LIFETIME end
        entry = pack_entry(serial, released, own_count)
      end
      is_eligible = entry and path == CAPPED_GRANT and other_count + own_count <= plan[#plan - 1]
      if entry and path == REPORT and recovers <= expiry then reply = DONE_WITHOUT_VERSION end
    end
    for index = 1, is_eligible and count or 0 do
      if index > 1 then
        cost = read('<d', requests, start + 8 * index)
        at, used, ends, refunded_total, generation = read('<ddddd', value, 40 * index - 7)
      end
      local unit, pace = plan[3 * index + 1], plan[3 * index + 2]
      local fits = true
      if unit > 0 then
        if now > at then used = used - (now - at) * pace else fits = now == at end
        used = (used > 0 and used or 0) + cost * unit
        local drain = used / pace
        ends = now + (drain % 1 > 0 and drain - drain % 1 + 1 or drain)
      else
        -- Nothing expires until the window or segment of the last grant is over.
        fits, used = used > 0 and at <= now and now < ends - pace, used + cost
      end
      if not fits or used > plan[3 * index] then
        reply = nil
        break
      end
      if ends > recovers then recovers = ends end
      reply = reply and pack('<c0ddddd', reply, now, used, ends, refunded_total, generation)
        or pack('<Bddddd', count, now, used, ends, refunded_total, generation)
    end
    if reply and path ~= REPORT then
      -- A grant's reply is the limit count and the states, as they are stored.
      if recovers <= expiry then
        call('SETRANGE', key, '31', reply)
      else
        store(key, true, signature, recovers, pack('<dc0c0', 0, reply, value:sub(32 + #reply)))
      end
    end
    if reply and entry then call('SETRANGE', key, entry_offset - 1, entry) end
  end
  if not reply then
    decide = decide or define_decide()
    reply = decide(key, value, plan_index, plan[#plan], start + 7)
  end
  replies[number + 1] = reply
end
return table.concat(replies)
