-- Changes that need no decision: charges, refunds, blocks, resets and imports. changes.rs packs them.
local CHARGE, REFUND, BLOCK, IMPORT = 0, 1, 2, 3
local MIN_WRITERS, MAX_WRITERS, WRITER_LIFETIME = 16, 1024, 600000000

-- An account has the serial of the last batch from each of its latest writers, so that a batch
-- which is sent again applies once. A serial is a timestamp of its writer's, and past MIN_WRITERS
-- only recent ones are kept. Returns whether the batch is new, and whether that is certain.
local function record_sequence(account, writer, serial)
  local sequences, length, oldest = { writer, serial }, #account.sequences, now - WRITER_LIFETIME
  local is_known = length < 2 * MIN_WRITERS or serial > oldest and length < 2 * MAX_WRITERS
  for index = 1, length, 2 do
    local other, last = account.sequences[index], account.sequences[index + 1]
    if other == writer then
      if last >= serial then return false, true end
      is_known = true
    elseif #sequences < 2 * (last > oldest and MAX_WRITERS or MIN_WRITERS) then
      sequences[#sequences + 1], sequences[#sequences + 2] = other, last
    end
  end
  account.sequences = sequences
  return true, is_known
end

local function reset(account, plan)
  local records = {}
  for index, limit in ipairs(plan) do
    records[index] = new_record(limit)
    -- Earlier charges were refunded with the rest, so none of their receipts may match.
    records[index].generation = max(now, account.records[index].generation + 2)
  end
  account.records, account.blocked, account.last_ban, account.escalation_end = records, 0, 0, 0
end

-- The receipt is the record as the charge left it, with what was `charged` and its `level` in tokens.
-- `pace` and `unit` are those of its policy. `lease_writer` is 0 unless the tokens were leased.
local function refund(limit, record, amount, charged, level, pace, unit, at, ends, refunded_total, generation, lease_writer)
  level = max(level - (record.refunded_total - refunded_total), charged)
  if record.generation == generation + 1 then
    -- The policy has changed once, and what then still counted of the charge was migrated.
    if ends <= record.changed then return end
    level = pace > 0 and level - ceil(max(record.changed - at, 0) * pace / unit) or charged
    amount, at = max(min(amount, level), 0), record.changed
  elseif record.generation ~= generation then
    return
  end
  for _, lease in ipairs(record.leases or {}) do
    if lease[1] == lease_writer and lease[2] == at then lease[4] = lease[4] - amount * limit.unit end
  end
  local taken = refund_tokens(limit, record, amount, at, level * limit.unit)
  record.refunded_total = record.refunded_total + taken
  if record.generation ~= generation then record.inherited = max(record.inherited - taken * limit.unit, 0) end
end

-- Adds the usage of a record from format 1.
local function import(limit, record, at, used, ...)
  local old = { at = at, used = used, older = { ... }, inherited = 0 }
  old.ends = limit.kind == BUCKET and at or expiry(limit, at)
  advance(limit, old)
  if record.used > 0 then return spend(limit, record, old.used) end
  record.at, record.used, record.ends, record.older = old.at, old.used, old.ends, old.older
end

local function apply_changes(account, plan, requests, position, may_refund)
  local count
  count, position = read('<I4', requests, position)
  for _ = 1, count do
    local code, index, length
    code, index, length, position = read('<BBI2', requests, position)
    local numbers = { read('<' .. ('d'):rep(length), requests, position) }
    position = table.remove(numbers)
    local limit, record = plan[index], account.records[index]
    if code == CHARGE then
      spend(limit, record, numbers[1] * limit.unit)
    elseif code == REFUND and may_refund then
      refund(limit, record, unpack(numbers))
    elseif code == BLOCK then
      account.blocked = max(account.blocked, now + numbers[1])
    elseif code == IMPORT then
      import(limit, record, unpack(numbers))
    end
  end
end

