-- The arithmetic of one limit, on its record. A bucket's `used` is its level, in 1/unit tokens, that
-- leaks by `pace` each microsecond. A window's is tokens. A sliding one has `pace` segments, and
-- lists in `older` the last time and the count of each but the newest, oldest first.
-- Every record has recovered at `ends`.
local BUCKET, FIXED, SLIDING, NEVER = 0, 1, 2, 1 / 0
local max, min, floor, ceil = math.max, math.min, math.floor, math.ceil

-- When a window's grant at `at` stops counting.
local function expiry(limit, at)
  if limit.calendar then return (select(2, window_around(limit, at))) end
  local period = limit.period
  local phase = at % period
  if limit.kind == FIXED then return at - phase + period end
  local scaled = phase * limit.pace
  return at - phase + period + ceil((scaled - scaled % period + period) / limit.pace)
end

local function set_level(limit, record, level)
  record.used, record.ends = level, record.at + (level > 0 and ceil(level / limit.pace) or 0)
end

local function newest_count(record)
  local count, older = record.used, record.older
  for index = 2, #older, 2 do count = count - older[index] end
  return count
end

-- Brings a record up to date. If the clock has stepped back, it waits for the clock.
local function advance(limit, record)
  if limit.kind == BUCKET then
    local leaked = max(now - record.at, 0) * limit.pace
    record.at = max(now, record.at)
    return set_level(limit, record, max(record.used - leaked, 0))
  end
  local before = record.used
  if record.ends <= now then record.used, record.older = 0, {} end
  local older = record.older
  while older[1] and expiry(limit, older[1]) <= now do
    table.remove(older, 1)
    record.used = record.used - table.remove(older, 1)
  end
  -- What was inherited is the oldest, so it expires first.
  record.inherited = max(record.inherited - (before - record.used), 0)
end

local function remaining(limit, record)
  local free = max(limit.size * limit.unit - record.used, 0)
  return (free - free % limit.unit) / limit.unit
end

-- How long until `cost` fits. A shaper lets a caller who `waits` leave only when nearly empty: up to
-- 4 ms early, since were it to become empty before a late caller came, that time would be lost.
local function wait_for(limit, record, cost, waits)
  if cost > limit.size then return NEVER end
  local max_level = (limit.size - cost) * limit.unit
  if waits and limit.shapes and cost > 0 then max_level = min(max_level, limit.pace * 4000) end
  local excess, older = record.used - max_level, record.older
  if excess <= 0 then return 0 end
  if limit.kind == BUCKET then return record.at - now + ceil(excess / limit.pace) end
  for index = 1, #older, 2 do
    excess = excess - older[index + 1]
    if excess <= 0 then return expiry(limit, older[index]) - now end
  end
  return record.ends - now
end

-- As many of `units` as fit in `capacity`. If any go uncounted, refunding a charge could
-- refund others, so no earlier receipt may match.
local function clamp_units(record, units, capacity)
  if units > capacity then record.generation, record.has_lost_count = record.generation + 2, true end
  return max(min(units, capacity), 0)
end

-- Spends `units`, whether or not they fit. Debt stops where sums would no longer be exact.
local function spend(limit, record, units)
  if units <= 0 then return end
  if limit.kind == BUCKET then
    local capacity = max(limit.pace, 1) * 2 ^ 52 - record.used
    return set_level(limit, record, record.used + clamp_units(record, units, capacity))
  end
  local present, count, older = max(now, record.at), newest_count(record), record.older
  if record.used == 0 then
    record.ends = expiry(limit, present)
  elseif limit.kind == SLIDING and present >= record.ends - limit.period then
    older[#older + 1], older[#older + 2] = record.at, count
    record.ends, count = expiry(limit, present), 0
  end
  record.at = present
  record.used = record.used + clamp_units(record, units, floor(2 ^ 52 / (limit.pace + 2)) - count)
end

-- Leased tokens may be spent as late as the lease's end, so a bucket must not leak them before it.
-- Its record lists each writer's lease as `{ writer, at, ends, units }`. Removes the leases that have
-- ended, and returns the level that the others need.
local function get_leased_level(limit, record)
  local active, units, ends = nil, 0, now
  for _, lease in ipairs(record.leases or {}) do
    if lease[3] > now and lease[4] > 0 then
      active = active or {}
      active[#active + 1], units, ends = lease, units + lease[4], max(ends, lease[3])
    end
  end
  record.leases = active
  return units + (ends - now) * limit.pace
end

-- Takes up to `amount` tokens out of a charge at `at` that left `level` units spent, as far as it
-- still counts. Returns how many. A bucket refunds at most its lowest level since then, which
-- excludes every other request's tokens.
local function refund_tokens(limit, record, amount, at, level)
  if limit.kind == BUCKET then
    local lowest = level - max(record.at - at, 0) * limit.pace
    local units = max(min(amount * limit.unit, lowest, record.used - get_leased_level(limit, record)), 0)
    set_level(limit, record, record.used - units)
    return ceil(units / limit.unit)
  end
  local ends, older, taken = expiry(limit, at), record.older, 0
  if ends == record.ends then taken = min(amount, newest_count(record)) end
  for index = #older - 1, 1, -2 do
    if expiry(limit, older[index]) == ends then
      taken = min(amount, older[index + 1])
      older[index + 1] = older[index + 1] - taken
      break
    end
  end
  record.used = record.used - taken
  while older[1] and newest_count(record) == 0 do
    table.remove(older)
    record.at = table.remove(older)
    record.ends = expiry(limit, record.at)
  end
  return taken
end

