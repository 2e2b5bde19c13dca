-- When the window that holds `time` opens and closes, for a limit of weeks or months or in a time
-- zone. policy/calendar.rs explains the sums, which are in seconds. limits.rs packs the calendar:
-- the months in a window, then for each of the zone's offsets its end and its shift, in minutes.
local function window_around(limit, time)
  local floor = math.floor
  local calendar, length = limit.calendar, limit.period / 1000000
  local months, count = read('<I4', calendar), (#calendar - 4) / 6

  -- The shift and start of the first offset that lasts beyond `second`, in UTC or shifted.
  local function offset_at(second, is_shifted)
    local low, high, since = 0, count - 1, -math.huge
    while low < high do
      local middle = floor((low + high) / 2)
      local ends, shift = read('<I4i2', calendar, 5 + 6 * middle)
      if (is_shifted and ends + shift or ends) * 60 > second then
        high = middle
      else
        low, since = middle + 1, ends * 60
      end
    end
    return read('<i2', calendar, 9 + 6 * low) * 60, since
  end

  local function start_of(window)
    local boundary = window * length
    if months > 0 then
      local month = window * months + 1970 * 12 - 2
      local years = floor(month / 12)
      local leap_days = floor(years / 4) - floor(years / 100) + floor(years / 400)
      boundary = (365 * years + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468) * 86400
    end
    local shift, since = offset_at(boundary, true)
    return math.max(boundary - shift, since)
  end

  local second = (time - time % 1000000) / 1000000
  local window = floor((second + offset_at(second, false)) / length)
  local opens, closes = start_of(window), start_of(window + 1)
  while opens > second do
    window, opens, closes = window - 1, start_of(window - 1), opens
  end
  while closes <= second do
    window, opens, closes = window + 1, closes, start_of(window + 2)
  end
  return opens * 1000000, closes * 1000000
end

