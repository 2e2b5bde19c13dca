//! The names of some limits as headers write them, and their `RateLimit-Policy`.
//!
//! Cloning a header value writes its reference count, which every request would share, unless the
//! value is static. So descriptions are interned for the life of the process, in a table of fixed size.
//! If no slot is free, the description is rebuilt for each response.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{LazyLock, OnceLock};

use http::HeaderValue;

use crate::policy::Rate;
#[cfg(feature = "tower")]
use crate::sync::{Counter, Ordering};

/// The largest integer of a structured field (RFC 9651).
pub(super) const MAX_INTEGER: u64 = 999_999_999_999_999;

const SLOT_COUNT: usize = 1_024;
/// How many slots a description may use.
const MAX_PROBES: usize = 8;

static INTERNED: [OnceLock<&Description>; SLOT_COUNT] = [const { OnceLock::new() }; SLOT_COUNT];
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

/// One limit, as the headers report it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NamedRate<'a> {
    pub name: &'a str,
    /// The index of its `Quotas` among those of the request, or 0. Above 0 the label has a suffix
    /// whether or not the name is repeated, so that it does not depend on another level's plan.
    pub level_index: usize,
    pub rate: Rate,
}

pub(super) struct Description {
    limits: Vec<Entry>,
    pub policy: HeaderValue,
    /// Its index in `INTERNED`.
    #[cfg_attr(not(feature = "tower"), allow(dead_code))]
    slot: Option<usize>,
}

pub(super) struct Entry {
    name: Box<str>,
    level_index: usize,
    pub rate: Rate,
    /// The name in quotes, escaped and made distinct. It is valid in a structured field and in JSON.
    pub label: String,
    /// The `q` and `w` of its policy. The window is whole seconds, so the quota is scaled to it and
    /// rounded down.
    pub quota: u64,
    pub window_seconds: u64,
    /// The body of a denial by this limit, cached by the layer.
    #[cfg(feature = "tower")]
    pub problem_body: OnceLock<String>,
}

/// An interned description, or one that a single response owns.
pub(super) enum DescriptionRef {
    Interned(&'static Description),
    Owned(Box<Description>),
}

impl DescriptionRef {
    pub fn intern(limits: &[NamedRate]) -> Self {
        // Few limits differ only in the rest of their rates, so that is not worth hashing.
        let mut hasher = HASHER.build_hasher();
        limits.iter().for_each(|NamedRate { name, level_index, rate }| {
            (name, level_index, rate.amount(), rate.period().as_secs()).hash(&mut hasher)
        });
        let first = hasher.finish() as usize % SLOT_COUNT;
        let describe = || Box::new(Description::new(limits.iter().copied(), |_| false));
        (first..first + MAX_PROBES)
            .map(|slot| slot % SLOT_COUNT)
            .map(|slot| *INTERNED[slot].get_or_init(|| describe().leak(slot)))
            .find(|interned| interned.limits().eq(limits.iter().copied()))
            .map_or_else(|| Self::Owned(describe()), Self::Interned)
    }
}

/// Caches an interned description until the policy change count differs.
///
/// Relaxed: the count and the slot are in one word, and a slot publishes its own content.
#[cfg(feature = "tower")]
#[derive(Default)]
pub(super) struct LastDescription(Counter);

#[cfg(feature = "tower")]
impl LastDescription {
    #[inline(always)]
    pub fn get(&self, changes: u64) -> Option<DescriptionRef> {
        let word = self.0.load(Ordering::Relaxed);
        let slot = word.wrapping_sub(Self::first_word(changes));
        INTERNED.get(usize::try_from(slot).ok()?)?.get().copied().map(DescriptionRef::Interned)
    }

    pub fn set(&self, changes: u64, description: &DescriptionRef) {
        if let Some(slot) = description.slot {
            self.0.store(Self::first_word(changes) + slot as u64, Ordering::Relaxed);
        }
    }

    /// Above any slot, so that the zero word is a cache miss.
    #[inline(always)]
    fn first_word(changes: u64) -> u64 {
        (changes + 1) * SLOT_COUNT as u64
    }
}

/// A copy may come to describe other limits, so it starts empty.
#[cfg(feature = "tower")]
impl Clone for LastDescription {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl std::ops::Deref for DescriptionRef {
    type Target = Description;

    #[inline(always)]
    fn deref(&self) -> &Description {
        match self {
            Self::Interned(description) => description,
            Self::Owned(description) => description,
        }
    }
}

impl Description {
    /// A label that is repeated, ignoring case, or that `is_taken`, gets a higher suffix.
    pub fn new<'a>(
        limits: impl Iterator<Item = NamedRate<'a>>,
        is_taken: impl Fn(&str) -> bool,
    ) -> Self {
        let mut entries = Vec::<Entry>::new();
        for limit in limits {
            let format_label = |number| match number {
                1 => quote_name(limit.name),
                _ => quote_name(&format!("{}-{number}", limit.name)),
            };
            let is_free = |label: &String| {
                !is_taken(label)
                    && !entries.iter().any(|entry| entry.label.eq_ignore_ascii_case(label))
            };
            let label = (limit.level_index + 1..).map(format_label).find(is_free);
            entries.push(Entry::new(limit, label.expect("the range is unbounded")));
        }
        let format_policy =
            |entry: &Entry| format!("{};q={};w={}", entry.label, entry.quota, entry.window_seconds);
        let items: Vec<_> = entries.iter().map(format_policy).collect();
        let policy = items.join(", ").try_into().expect("labels and digits are printable ASCII");
        Self { limits: entries, policy, slot: None }
    }

    fn leak(mut self: Box<Self>, slot: usize) -> &'static Self {
        let text = String::from_utf8_lossy(self.policy.as_bytes()).into_owned();
        self.policy = HeaderValue::from_static(text.leak());
        self.slot = Some(slot);
        Box::leak(self)
    }

    #[inline]
    pub fn limits(&self) -> impl Iterator<Item = NamedRate<'_>> {
        (self.limits.iter()).map(|&Entry { ref name, level_index, rate, .. }| NamedRate {
            name,
            level_index,
            rate,
        })
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Entry> {
        self.limits.get(index)
    }
}

impl Entry {
    fn new(NamedRate { name, level_index, rate }: NamedRate, label: String) -> Self {
        const SECOND: u128 = 1_000_000_000;
        let period = rate.period().as_nanos().max(1);
        let window = period.div_ceil(SECOND);
        let quota = u128::from(rate.amount()).saturating_mul(window * SECOND) / period;
        let [quota, window_seconds] =
            [quota, window].map(|number| number.min(MAX_INTEGER.into()) as u64);
        Self {
            name: name.into(),
            level_index,
            rate,
            label,
            quota,
            window_seconds,
            #[cfg(feature = "tower")]
            problem_body: OnceLock::new(),
        }
    }
}

fn quote_name(name: &str) -> String {
    let printable = name.replace(|c: char| !(' '..='~').contains(&c), "?");
    format!("\"{}\"", printable.replace('\\', "\\\\").replace('"', "\\\""))
}
