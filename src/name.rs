//! The names of a plan's limits. Each is stored once, so that a denial can hold one and be `Copy`.

use core::fmt;

/// A thin pointer to a name that lives as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct LimitName(&'static &'static str);

impl LimitName {
    /// Returns the process's single copy of `name`.
    #[cfg(feature = "std")]
    pub fn intern(name: &str) -> Result<Self, crate::error::ConfigError> {
        use std::collections::BTreeMap;
        use std::sync::Mutex;

        /// Names are never freed, so their number has a bound.
        const MAX_NAMES: usize = 65_536;
        static NAMES: Mutex<BTreeMap<&str, LimitName>> = Mutex::new(BTreeMap::new());
        let mut names = crate::sync::lock(&NAMES);
        if let Some(known) = names.get(name) {
            return Ok(*known);
        }
        if names.len() == MAX_NAMES {
            return Err(crate::error::ConfigError::new(format_args!(
                "cannot add the limit name {name:?}: the maximum of {MAX_NAMES} distinct names is \
                 for the whole process, and names are never freed; name a limit for what it \
                 counts, not for its customer"
            )));
        }
        let stored = Self(Box::leak(Box::new(&*String::from(name).leak())));
        names.insert(stored.as_str(), stored);
        Ok(stored)
    }

    /// A name that equals only those made from the same static.
    #[cfg(feature = "std")]
    pub fn from_static(name: &'static &'static str) -> Self {
        Self(name)
    }

    #[inline]
    pub fn as_str(self) -> &'static str {
        self.0
    }
}

impl PartialEq for LimitName {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq(self.0, other.0)
    }
}

impl Eq for LimitName {}

impl fmt::Debug for LimitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
