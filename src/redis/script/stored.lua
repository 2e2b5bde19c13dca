-- Plans as plan.rs packs them, and accounts as they are stored. docs/redis.md gives the bytes.
local TAG, NO_PLAN, MAX_RECORDS = 'tg2', '\0\0\0\0\0\0', 32

-- A limit's `head` says how to read its record: kind, period, unit, pace and name.
local function read_head(head)
  local kind, period, unit, pace = read('<Bddd', head)
  return { head = head, kind = kind, period = period, unit = unit, pace = pace, name = head:sub(26) }
end

local function read_plan(packed, position)
  local plan, count = {}, nil
  plan.id, plan.layout, count = read('<xxxc6c6B', packed, packed:byte() + 2)
  -- The cap is the last field that batch.lua has read.
  plan.cap, plan.lease_lifetime, plan.ban, plan.first_ban, plan.max_ban, position =
    read('<ddBdd', packed, position - 8)
  for index = 1, count do
    local size, shapes, head, calendar
    size, shapes, head, calendar, position = read('<dBBc0I2c0', packed, position)
    local limit = read_head(head)
    limit.size, limit.shapes, limit.calendar = size, shapes == 1, calendar ~= '' and calendar
    plan[index] = limit
  end
  return plan
end

local function new_record(limit)
  return {
    head = limit.head, at = 0, used = 0, ends = 0, refunded_total = 0, generation = now,
    older = {}, changed = 0, inherited = 0, total = 0, ahead = 0,
  }
end

local function pack_state(record)
  return pack('<ddddd', record.at, record.used, record.ends, record.refunded_total, record.generation)
end

-- Raises an error if the value is not an account.
local function read_account(value)
  local account = {
    id = NO_PLAN, blocked = 0, records = {}, request_expiries = {}, sequences = {}, last_ban = 0,
    escalation_end = 0, in_flight = '',
  }
  if not value then return account end
  local tag, count, position
  tag, account.id, account.layout, account.blocked, count, position = read('<c3c6c6xxxxxxxxdB', value)
  assert(tag == TAG)
  local details, trailer
  details, account.request_expiries, account.sequences, account.last_ban, account.escalation_end,
    account.plan, account.plan_version, account.plan_writer, trailer =
    unpack(cmsgpack.unpack(value:sub(position + 40 * count)))
  if trailer then account.in_flight = trailer:sub(1, -4) end
  for index, detail in ipairs(details) do
    local record = {}
    record.head, record.older, record.changed, record.inherited, record.total, record.ahead = unpack(detail)
    record.leases = detail[8]
    record.at, record.used, record.ends, record.refunded_total, record.generation =
      read('<ddddd', detail[7] or value, detail[7] and 1 or position + 40 * (index - 1))
    account.records[index] = record
  end
  return account
end

-- Returns whether it was stored.
local function write_account(key, exists, account, count)
  local states, details, recovers = '', {}, max(account.blocked, account.escalation_end)
  for index, record in ipairs(account.records) do
    details[index] =
      { record.head, record.older, record.changed, record.inherited, record.total, record.ahead }
    if index > count then details[index][7] = pack_state(record) else states = states .. pack_state(record) end
    if record.leases then details[index][7], details[index][8] = details[index][7] or false, record.leases end
    if record.used > 0 then recovers = max(recovers, record.ends) end
  end
  for _, ends in pairs(account.request_expiries) do recovers = max(recovers, ends) end
  local entries = {}
  for offset = 1, #account.in_flight, 40 do
    local entry_count, expires = read('<dd', account.in_flight, offset + 24)
    if expires > now then entries[#entries + 1] = account.in_flight:sub(offset, offset + 39) end
    if entry_count > 0 then recovers = max(recovers, expires) end
  end
  if account.plan then recovers = NEVER end
  local rest = {
    details, account.request_expiries, account.sequences, account.last_ban, account.escalation_end,
    account.plan or false,
  }
  if account.plan_version or entries[1] then
    local marker = next(account.request_expiries) and 0 or 1
    rest[7], rest[8] = account.plan_version or false, account.plan_writer or false
    rest[9] = table.concat(entries) .. pack('<I2B', #entries, marker)
  end
  local signature = TAG .. account.id .. account.layout
  return store(key, exists, signature, recovers, pack('<dBc0c0', account.blocked, count, states, cmsgpack.pack(rest)))
end

-- Units of one limit as those of another, rounded up.
local function convert(units, from, to)
  if from.unit == to.unit then return units end
  local fraction = units % from.unit
  return (units - fraction) / from.unit * to.unit + ceil(fraction / from.unit * to.unit)
end

-- Turning to a fixed window again and again must not earn a refill at each of its boundaries. Once a
-- whole period is counted in `ahead`, a boundary is left out, as in state/early_refills.rs.
local function count_early_refill(limit, record, from, source)
  local function into(window, ends) return max(now - (ends - window.period), 0) end
  if from.kind == FIXED then
    record.ahead = record.ahead - into(from, source.used > 0 and source.ends or expiry(from, now))
  end
  if limit.kind ~= FIXED then return end
  record.ahead = max(record.ahead + into(limit, expiry(limit, now)), 0)
  if record.ahead >= limit.period then
    record.at, record.ahead = expiry(limit, now), min(record.ahead - limit.period, limit.period - 1)
  end
end

-- The units in an up-to-date record that were not inherited. A bucket leaks the inherited first.
local function gained_units(limit, record)
  local leaked = limit.kind == BUCKET and max(record.at - record.changed, 0) * limit.pace or 0
  return max(record.used - max(record.inherited - leaked, 0), 0)
end

-- The record for `limit`, whose name was last used under another policy, in `source`. `own` is its
-- record from when it last had this kind and period, if any.
local function migrate_record(limit, source, own, is_for_all)
  local from, record = read_head(source.head), new_record(limit)
  advance(from, source)
  advance(limit, record)
  local units = convert(source.used, from, limit)
  -- A running total of the tokens that the name has gained under each of its policies.
  source.total = source.total + gained_units(from, source) / from.unit
  if own then
    local before = read_head(own.head)
    advance(before, own)
    -- Processes that disagree migrate only new usage, or usage would never expire.
    local added = min(floor((source.total - own.total) * limit.unit + 0.5), units)
    local kept = convert(own.used, before, limit)
    units = max(kept + added, is_for_all and units or 0)
    if own.head == limit.head and not is_for_all then record, units = own, added end
  end
  record.ahead = source.ahead
  if is_for_all then count_early_refill(limit, record, from, source) end
  record.generation, record.refunded_total = source.generation + 1, source.refunded_total
  spend(limit, record, units)
  record.changed, record.inherited, record.total = now, record.used, source.total
  return record
end

-- Rearranges an account to start with a record for each of the plan's limits, matched by name.
-- The rest follow, latest first, for the processes that still use them. There are none if the
-- change `is_for_all` processes at once.
local function align_records(account, plan, is_for_all)
  local records = {}
  for index, limit in ipairs(plan) do
    local latest, own
    for _, record in ipairs(account.records) do
      if record.head:sub(26) == limit.name then
        latest = latest or record
        if not own and record.head:sub(1, 9) == limit.head:sub(1, 9) then own = record end
      end
    end
    if own then own.is_replaced = true end
    records[index] = not latest and new_record(limit)
      or latest.head == limit.head and latest
      or migrate_record(limit, latest, own ~= latest and own, is_for_all)
  end
  for _, record in ipairs(is_for_all and {} or account.records) do
    if not record.is_replaced and #records < MAX_RECORDS then records[#records + 1] = record end
  end
  account.records, account.layout = records, plan.layout
end

