-- Merges an account that was stored under another `slot_groups` into this one.

local function find_record(records, name)
  for index, record in ipairs(records) do
    if record.head:sub(26) == name then return index end
  end
end

local function merge_account(account, source)
  local records, added_records = account.records, source.records
  if source.plan and (not account.plan or (source.plan_version or 0) > (account.plan_version or now)) then
    account.id, account.plan = source.id, source.plan
    account.plan_version, account.plan_writer = source.plan_version, source.plan_writer
    -- Usage is added under the policies of the plan that wins.
    records, added_records = added_records, records
  end
  for added_index, added in ipairs(added_records) do
    local from = read_head(added.head)
    -- Only the first record of a name is current.
    if find_record(added_records, from.name) == added_index then
      local index = find_record(records, from.name) or #records + 1
      local record = records[index]
      local limit = record and read_head(record.head)
      advance(from, added)
      if record then advance(limit, record) end
      if record and record.used > 0 then
        spend(limit, record, convert(added.used, from, limit))
      else
        records[index] = added
      end
    end
  end
  -- No plan has this layout, so the next request aligns the records by name.
  account.records, account.layout = records, NO_PLAN
  for _, field in ipairs({ 'blocked', 'last_ban', 'escalation_end' }) do
    account[field] = max(account[field], source[field])
  end
end

