//! Reserves several claims, and rolls them back if one is denied.

use core::hint::cold_path;

use smallvec::SmallVec;

use super::inline::{INLINE_CLAIMS, InlineClaims};
use super::{Reservations, distinct, peek_all};
use crate::algorithm::ReserveMode;
use crate::clock::SharedReading;
use crate::limiter::Claim;
use crate::outcome::{Granted, Outcome, Status};
use crate::state::{RawReservation, charge_all};
use crate::units::Nanos;

/// Reservations, each with the index of its claim.
type Reserved = SmallVec<(usize, RawReservation), INLINE_CLAIMS>;

/// Reserves every claim for immediate use, or none. A leaky bucket shapes only if `may_shape`.
///
/// This is the fast path: a few claims on different limits that all fit, with no race. The rest is
/// out of line, so that the compiler builds the reservations only where they are needed.
#[inline(always)]
pub(crate) fn take_all(
    inline: InlineClaims,
    may_shape: bool,
    keep: Option<&mut Reservations>,
) -> Outcome {
    let (claims, mut reading) = (inline.slice, SharedReading::default());
    // With a pre-check, only a race needs a rollback. Claim 0 needs none: its CAS validates it.
    let all_fit = inline.covers_all_claims()
        && inline.all(
            #[inline(always)]
            |index, claim| {
                index == 0
                    || !inline.has_earlier(index, claim)
                        && claim.limiter.fits(claim.key, claim.cost, &mut reading)
            },
        );
    if !all_fit {
        cold_path();
        return take_rest(claims, None, reading, may_shape, keep);
    }
    let (mut reservations, mut tightest) = ([None; INLINE_CLAIMS], Status::UNLIMITED);
    let all_reserved = inline.all(
        #[inline(always)]
        |index, Claim { limiter, key, cost }| {
            reservations[index] = limiter.reserve_now(key, cost, may_shape, &mut reading);
            let Some(RawReservation { granted, .. }) = reservations[index] else { return false };
            if index == 0 || granted.status.remaining < tightest.remaining {
                tightest = Status { index, ..granted.status };
            }
            true
        },
    );
    if all_reserved && keep.is_none() {
        return Ok(Granted { status: tightest });
    }
    let mut reserved = Reserved::new();
    inline.all(
        #[inline(always)]
        |index, _| {
            reservations[index].map(|reservation| reserved.push((index, reservation))).is_some()
        },
    );
    match keep {
        Some(keep) if all_reserved => keep.extend_from_slice(&reserved),
        keep => return reserve_rest(claims, reserved, may_shape, keep),
    }
    Ok(Granted { status: tightest })
}

/// As [`take_all`] for any claims, one of which may be `held` already. A denial refunds that one.
#[inline(never)]
pub(crate) fn take_rest(
    claims: &[Claim],
    held: Option<(usize, RawReservation)>,
    mut reading: SharedReading,
    may_shape: bool,
    keep: Option<&mut Reservations>,
) -> Outcome {
    let held_index = held.as_ref().map(|(index, _)| *index);
    // Only a denial needs a fresh reading of the clock.
    let unverified = distinct(claims).filter(|(index, Claim { limiter, key, cost })| {
        Some(*index) != held_index && !limiter.fits(*key, *cost, &mut reading)
    });
    match peek_all(unverified) {
        // A denial of claim 0 is left to its reservation, which is authoritative and needs no
        // rollback.
        Err(denied) if held.is_some() || denied.index() > 0 => {
            held.inspect(|(index, reservation)| claims[*index].undo(reservation));
            Err(denied)
        }
        _ => reserve_rest(claims, Reserved::from_iter(held), may_shape, keep),
    }
}

/// Reserves the claims that are not yet `reserved`, or else rolls them all back.
#[inline(never)]
fn reserve_rest(
    claims: &[Claim],
    mut reserved: Reserved,
    may_shape: bool,
    keep: Option<&mut Reservations>,
) -> Outcome {
    let reserve = |reserved: &mut Reserved, (index, claim): (usize, Claim)| {
        if reserved.iter().all(|(other, _)| *other != index) {
            let queues = claim.limiter.queues();
            let mode = if may_shape { queues.reserve_mode() } else { ReserveMode::Immediate };
            let reservation = claim.reserve(Nanos::ZERO, mode);
            reserved.push((index, reservation.map_err(|denied| denied.at_index(index))?));
        }
        Ok(())
    };
    let undo = |reserved: &mut Reserved, (index, claim): (usize, Claim)| {
        let found = reserved.iter().find(|(other, _)| *other == index);
        found.inspect(|(_, reservation)| claim.undo(reservation));
    };
    // The held claims come first, so that any denial rolls them back.
    let held: SmallVec<_, INLINE_CLAIMS> = reserved.iter().map(|(index, _)| *index).collect();
    let others = distinct(claims).filter(|(index, _)| !held.contains(index));
    let all = held.iter().map(|index| (*index, claims[*index])).chain(others);
    charge_all(all, &mut reserved, reserve, undo)?;
    if let Some(keep) = keep {
        keep.extend_from_slice(&reserved);
    }
    let least = reserved
        .iter()
        .min_by_key(|(index, reservation)| (reservation.granted.remaining(), *index));
    let status =
        least.map(|(index, reservation)| Status { index: *index, ..reservation.granted.status });
    Ok(Granted { status: status.unwrap_or(Status::UNLIMITED) })
}
