-- Runs one request on one account, all or nothing, as the back end in memory does.
local TAKE, WAIT, PEEK, BAN, CHANGE, PROBE, MERGE = 0, 1, 2, 3, 4, 5, 6
local DECIDED, OTHER_PLAN, LOST_PLAN, UNREADABLE, DONE = 100, 101, '\102', '\103', 104
local SET_PLAN, RESTORE_PLAN, ANY_PLAN = 1, 2, 3
local plans = {}

-- A request while blocked is no new violation. Returns whether the key was banned.
local function ban(account, plan)
  if account.blocked > now then return false end
  local last = now < account.escalation_end and account.last_ban or 0
  account.last_ban = min(max(2 * last, plan.first_ban), plan.max_ban)
  account.blocked = now + account.last_ban
  if plan.max_ban > plan.first_ban then account.escalation_end = account.blocked + plan.max_ban end
  return true
end

-- Counts the in-flight requests that the previous release has stored, one map entry for each.
local function count_listed_requests(account)
  local count = 0
  for id, ends in pairs(account.request_expiries) do
    if ends > now then count = count + 1 else account.request_expiries[id] = nil end
  end
  return count
end

-- Spends up to `requested` more on every limit, as a lease. Returns how many, and for how long.
local function take_lease(account, plan, costs, requested)
  local lifetime = plan.lease_lifetime
  for index, limit in ipairs(plan) do
    local record = account.records[index]
    -- Half of what remains is left for other processes.
    requested = min(requested, floor(remaining(limit, record) / 2))
    if limit.kind ~= BUCKET then
      -- A lease ends with the window or segment that it is counted in.
      lifetime = min(lifetime, record.ends - (limit.kind == SLIDING and limit.period or 0) - now)
    end
  end
  for index, limit in ipairs(requested > 0 and plan or {}) do
    local record = account.records[index]
    if limit.kind == BUCKET then
      -- The padding leaks until the lease ends. It lies below this request's cost, so that a
      -- refund of that cost cannot remove it.
      record.used = max(record.used, limit.pace * lifetime + costs[index] * limit.unit)
      local writer = read('<d', requests, 2)
      local leases = { { writer, record.at, now + lifetime, requested * limit.unit } }
      for _, lease in ipairs(record.leases or {}) do
        if lease[1] ~= writer and lease[3] > now then leases[#leases + 1] = lease end
      end
      record.leases = leases
    end
    spend(limit, record, requested * limit.unit)
  end
  return requested, lifetime
end

-- Returns the index and the wait of the limit that denies for longest, and whether to ban.
local function check_limits(account, plan, costs, waits)
  local slowest_index, max_wait, is_violation = 1, 0, false
  for index, limit in ipairs(plan) do
    local wait = wait_for(limit, account.records[index], costs[index], waits)
    if wait > max_wait then slowest_index, max_wait = index, wait end
    if index == plan.ban then is_violation = wait > 0 and costs[index] <= limit.size end
  end
  return slowest_index, max_wait, is_violation
end

local function pack_records(account, plan)
  local described = ''
  for index in ipairs(plan) do
    local record = account.records[index]
    -- The reply is a receipt, and none may match for a charge that was not counted in full.
    if record.has_lost_count then record.generation = 0 end
    described = described .. pack_state(record)
  end
  for index in ipairs(plan) do
    local older = account.records[index].older
    described = described .. pack('<I2' .. ('d'):rep(#older), #older / 2, unpack(older))
  end
  return described
end

-- A plan that the previous release has stored has no version, and counts as set just now.
local function pack_other_plan(account)
  return pack('<BdI4c0', OTHER_PLAN, account.plan_version or now, #account.plan, account.plan)
end

local function store_plan(account, plan, text, version, writer)
  -- An empty text records that a plan was cleared, so that no process restores it.
  account.id, account.plan = plan.id, (text ~= '' or account.plan) and text
  if account.plan then account.plan_version, account.plan_writer = version, writer end
end

return function(key, value, plan_index, details_at, position)
  local plan = plans[plan_index] or read_plan(ARGV[plan_index], details_at)
  plans[plan_index] = plan
  local operation = requests:byte(position)
  if operation == PROBE then return call('SET', key, '', 'PX', '1') and DONE_WITHOUT_VERSION end
  local costs = { read('<x' .. ('d'):rep(max(#plan, 1)), requests, position) }
  position = table.remove(costs)
  local is_readable, account = pcall(read_account, value)
  if not is_readable then return UNREADABLE end

  if operation == MERGE then
    local writer, source = read('<dI4c0', requests, position)
    is_readable, source = pcall(read_account, source)
    if not is_readable then return UNREADABLE end
    if not record_sequence(account, writer, 0) then return DONE_WITHOUT_VERSION end
    merge_account(account, source)
    return write_account(key, value, account, 0) and DONE_WITHOUT_VERSION or UNREADABLE
  end

  local resets, may_refund, plan_role, version = 0, true, 0, 0
  if operation == CHANGE then
    local writer, serial, is_resent, age, text
    writer, serial, is_resent, resets, plan_role, version, age, text, position =
      read('<ddBBBddI4c0', requests, position)
    if plan_role == RESTORE_PLAN then
      if account.plan and (account.plan_version or now) >= version then return DONE_WITHOUT_VERSION end
      store_plan(account, plan, text, version, 0)
    else
      local is_new, is_certain = record_sequence(account, writer, serial)
      if not is_new then return pack('<Bd', DONE, account.id == plan.id and account.plan_version or 0) end
      may_refund = is_certain or is_resent == 0
    end
    if plan_role == SET_PLAN then
      -- `version` is the latest that the caller knew when it set the plan, `age` ago. A plan that
      -- another process has set since then stays.
      local stored_version = account.plan_version or 0
      if age > 0 and account.plan_writer ~= writer and stored_version > max(version, now - age) then
        return pack_other_plan(account)
      end
      local is_versioned = text ~= '' or account.plan or version > 0
      version = is_versioned and max(now - age, version + 1, stored_version + 1) or 0
      store_plan(account, plan, text, version, writer)
    end
  end
  if account.id ~= plan.id and plan_role ~= ANY_PLAN then
    return account.plan and pack_other_plan(account) or LOST_PLAN
  end

  -- A new layout is stored even by a denial, so that usage recovers at the new rate from now on.
  local is_changed = value and account.layout ~= plan.layout
  if account.layout ~= plan.layout then align_records(account, plan, plan_role == SET_PLAN) end
  if resets == 1 then reset(account, plan) end
  for index, limit in ipairs(plan) do advance(limit, account.records[index]) end

  local slowest_index, wait, is_granted, leased, lifetime = 1, 0, false, 0, 0
  local in_flight = count_listed_requests(account)
  if operation == CHANGE then
    apply_changes(account, plan, requests, position, may_refund)
    is_changed = true
  elseif operation == BAN then
    is_changed = plan.ban > 0 and ban(account, plan)
  else
    -- TAKE, WAIT, PEEK, or an in-flight report alone.
    local requested, report_serial = read('<dd', requests, position)
    local entries = account.in_flight
    local offset, other_count, own_count, needs_write, serial, released =
      merge_report(entries, 1, #entries, position + 8)
    in_flight = in_flight + other_count
    if operation <= PEEK then
      local is_violation
      slowest_index, wait, is_violation = check_limits(account, plan, costs, operation == WAIT)
      if is_violation and operation == TAKE and ban(account, plan) then is_changed = true end
      is_granted = wait == 0 and account.blocked <= now and in_flight + own_count < plan.cap
    end
    if is_granted then
      for index, limit in ipairs(plan) do
        spend(limit, account.records[index], costs[index] * limit.unit)
        is_changed = is_changed or costs[index] > 0
      end
      if report_serial > 0 and operation ~= PEEK then own_count, needs_write = own_count + 1, true end
      if requested > 0 then leased, lifetime = take_lease(account, plan, costs, requested) end
    end
    if needs_write then
      offset, is_changed = offset or #entries + 1, true
      account.in_flight = entries:sub(1, offset - 1) .. pack_entry(serial, released, own_count) .. entries:sub(offset + 40)
    end
    in_flight = in_flight + own_count
  end

  if is_changed and operation ~= PEEK then
    if not write_account(key, value, account, #plan) then return UNREADABLE end
  elseif not value and call('EXISTS', key) == 1 then
    return UNREADABLE
  end
  return pack('<BBBddddddc0', DECIDED, is_granted and 1 or 0, slowest_index - 1, wait,
    max(account.blocked - now, 0), in_flight, leased, lifetime, version, pack_records(account, plan))
end
