//! The order in which requests are shed.

/// The importance of a request to an [`AdaptiveLimiter`](crate::AdaptiveLimiter). Under overload, a
/// priority gets only the capacity that the higher ones leave unused.
///
/// ```
/// use tidegate::Priority;
///
/// assert!(Priority::Low < Priority::default() && Priority::High < Priority::Critical);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Shed first: batch jobs, prefetches and crawlers.
    Low,
    /// Ordinary requests.
    #[default]
    Normal,
    /// Served before ordinary requests.
    High,
    /// Shed last: health checks and operator commands.
    Critical,
}

impl Priority {
    /// In ascending order, so `ALL[priority as usize] == priority`.
    pub(super) const ALL: [Self; 4] = [Self::Low, Self::Normal, Self::High, Self::Critical];
}
