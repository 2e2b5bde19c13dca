//! A time zone as a plain table, so that deciding needs no database.

use core::fmt;
use core::hash::{Hash, Hasher};

/// An interval in which local time has a constant offset from UTC. It starts where the previous one
/// ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offset {
    /// Seconds since the Unix epoch.
    pub until: i64,
    /// Local time less UTC.
    pub seconds: i64,
}

impl Offset {
    /// The end of a zone's last offset: beyond any clock, and small enough to add to without
    /// overflow.
    const FOREVER: i64 = i64::MAX / 2;
}

/// Each is made once and never freed, which lets a policy that names one be `Copy`.
pub(super) struct Zone {
    pub name: &'static str,
    /// In order of time. The last one lasts for ever.
    pub offsets: &'static [Offset],
}

impl Zone {
    pub const UTC: &Self =
        &Self { name: "UTC", offsets: &[Offset { until: Offset::FOREVER, seconds: 0 }] };
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

#[cfg(feature = "time-zones")]
mod database {
    use std::sync::{Mutex, PoisonError};

    use jiff::tz::TimeZone;

    use super::{Offset, Zone};
    use crate::error::ConfigError;

    /// When a clock's 64 bits of nanoseconds run out, in the year 2554.
    const LAST_SECOND: i64 = (u64::MAX / 1_000_000_000) as i64;

    /// Holds at most the database's 600 or so names, since any other is rejected.
    static ZONES: Mutex<Vec<&Zone>> = Mutex::new(Vec::new());

    impl Zone {
        /// The zone with this IANA name, in any letter case.
        pub fn named(name: &str) -> Result<&'static Self, ConfigError> {
            let rules = TimeZone::get(name.trim()).ok();
            let Some((rules, name)) = rules.as_ref().and_then(|r| Some((r, r.iana_name()?))) else {
                return Err(ConfigError::new(format_args!(
                    "unknown time zone \"{name:.64}\"; write an IANA name such as Europe/Berlin, \
                     America/New_York or UTC"
                )));
            };
            let mut zones = ZONES.lock().unwrap_or_else(PoisonError::into_inner);
            Ok(zones.iter().copied().find(|zone| zone.name == name).unwrap_or_else(|| {
                let (name, offsets) =
                    (Box::leak(name.into()), Box::leak(collect_offsets(rules).into()));
                let zone = Box::leak(Box::new(Self { name, offsets }));
                zones.push(zone);
                zone
            }))
        }
    }

    fn collect_offsets(rules: &TimeZone) -> Vec<Offset> {
        let epoch = jiff::Timestamp::UNIX_EPOCH;
        let (mut offsets, mut seconds) = (Vec::new(), rules.to_offset(epoch).seconds().into());
        for change in rules.following(epoch) {
            let until = change.timestamp().as_second();
            if until > LAST_SECOND {
                break;
            }
            offsets.push(Offset { until, seconds });
            seconds = change.offset().seconds().into();
        }
        offsets.push(Offset { until: Offset::FOREVER, seconds });
        offsets
    }
}
