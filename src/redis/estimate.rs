//! A lower bound on how much of an outage's usage still counts. The fallback knows better, but it
//! may evict a key before its usage is reported.

use std::time::{Duration, Instant};

use crate::units::Tokens;

/// How usage expires.
#[derive(Clone, Copy)]
pub(super) enum Expiry {
    /// A bucket's, continuously.
    Leak { tokens_per_second: f64 },
    /// A window's, all at once after this long.
    After(Duration),
}

#[derive(Clone, Copy)]
pub(super) struct UsageEstimate {
    tokens: f64,
    updated_at: Instant,
    expiry: Expiry,
}

impl UsageEstimate {
    pub fn new() -> Self {
        Self { tokens: 0.0, updated_at: Instant::now(), expiry: Expiry::After(Duration::ZERO) }
    }

    fn advance(self) -> Self {
        let now = Instant::now();
        let elapsed = now - self.updated_at;
        let (tokens, expiry) = match self.expiry {
            Expiry::Leak { tokens_per_second } => {
                ((self.tokens - tokens_per_second * elapsed.as_secs_f64()).max(0.0), self.expiry)
            }
            Expiry::After(lifetime) if elapsed >= lifetime => (0.0, Expiry::After(Duration::ZERO)),
            Expiry::After(lifetime) => (self.tokens, Expiry::After(lifetime - elapsed)),
        };
        Self { tokens, updated_at: now, expiry }
    }

    pub fn add(&mut self, amount: Tokens, expiry: Expiry) {
        *self = self.advance();
        // A sliding window's tokens all count as expiring with the earliest.
        if self.tokens == 0.0
            || !matches!((self.expiry, expiry), (Expiry::After(_), Expiry::After(_)))
        {
            self.expiry = expiry;
        }
        self.tokens += amount.0 as f64;
    }

    pub fn subtract(&mut self, amount: Tokens) {
        self.tokens = (self.tokens - amount.0 as f64).max(0.0);
    }

    /// Rounded up, as the fallback's own count is.
    pub fn unexpired_tokens(&self) -> Tokens {
        Tokens(self.advance().tokens.ceil() as u64)
    }
}
