//! Charges several limits, all or nothing.
//!
//! Each limit is a word of its own, so the charges are made one by one, and a denial rolls back the
//! earlier ones. A racing call can be denied over tokens that are about to be rolled back. Callers
//! check all limits by loads first, which leaves only races to roll back.

/// Calls `charge` for each of `limits`. After a denial it calls `roll_back` for each that was charged.
/// Both get `receipts`.
#[inline(always)]
pub(crate) fn charge_all<L, R, E>(
    limits: impl Iterator<Item = L> + Clone,
    receipts: &mut R,
    mut charge: impl FnMut(&mut R, L) -> Result<(), E>,
    mut roll_back: impl FnMut(&mut R, L),
) -> Result<(), E> {
    for (charged_count, limit) in limits.clone().enumerate() {
        if let Err(denied) = charge(receipts, limit) {
            core::hint::cold_path();
            limits.take(charged_count).for_each(|limit| roll_back(receipts, limit));
            return Err(denied);
        }
    }
    Ok(())
}
