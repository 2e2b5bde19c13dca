//! What an admitted request holds until its response body ends.

use std::fmt;
use std::sync::Arc;

use http::Extensions;

use super::admission::Admission;
use super::claims::Levels;
use super::request::RequestHead;
use super::settlement::Settlement;
use crate::limiter::in_flight::OwnedInFlightGuard;
use crate::quotas::Permit;
use crate::quotas::joined::JoinedPermits;

/// A request's slots in every [`InFlight`](crate::InFlight) and
/// [`KeyedInFlight`](crate::KeyedInFlight) of the layers that admitted it, as a request extension.
///
/// The slots are released once the response body has ended and every clone is dropped. Move a clone
/// into work that outlives the response, such as a WebSocket.
///
#[doc = layer_example!(
    "let sockets = std::sync::Arc::new(InFlight::new(1)?);",
    "let upgrade = async |axum::Extension(slots): axum::Extension<InFlightSlots>| {",
    "    tokio::spawn(async move { let _slots = slots; std::future::pending::<()>().await });",
    "};",
    "let mut app = axum::Router::new().fallback(upgrade).layer(RateLimitLayer::new(sockets.clone()));",
    "drop(tower_service::Service::call(&mut app, axum::extract::Request::new(String::new())).await?);",
    "assert_eq!(sockets.available(), 0);"
)]
#[derive(Clone)]
pub struct InFlightSlots {
    _shared: Arc<SharedSlots>,
}

struct SharedSlots {
    _guards: Vec<(usize, OwnedInFlightGuard)>,
    _outer_slots: Option<InFlightSlots>,
}

impl fmt::Debug for InFlightSlots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlightSlots").finish_non_exhaustive()
    }
}

/// It is boxed, so that a response that retains nothing stays small.
pub(super) struct Retained {
    /// It is dropped first, so that a waiter who gets a slot sees the settled cost.
    pub settlement: Option<Box<Settlement>>,
    permit: Option<Arc<Permit>>,
    slots: Option<InFlightSlots>,
}

impl Retained {
    /// Joins the permits and takes the guards of `admission`, along with those of outer layers.
    #[inline(never)]
    pub fn new(
        levels: &Levels,
        admission: &mut Admission,
        request: RequestHead,
        is_enforced: bool,
    ) -> Box<Self> {
        let guards = &mut admission.grants.guards;
        // An observing layer gives the handler its extensions even if it has acquired nothing.
        let slots = (!levels.in_flight.is_empty()).then(|| InFlightSlots {
            _shared: Arc::new(SharedSlots {
                _guards: std::mem::take(guards),
                _outer_slots: request.extensions.get().cloned(),
            }),
        });
        Box::new(Self {
            settlement: None,
            permit: join_permits(levels, admission, request, is_enforced),
            slots,
        })
    }

    pub fn insert_extensions(&self, extensions: &mut Extensions) {
        if let Some(permit) = &self.permit {
            extensions.insert(permit.clone());
        }
        if let Some(slots) = &self.slots {
            extensions.insert(slots.clone());
        }
    }
}

/// The permit for the handler. `None` if `levels` has no `Quotas`.
fn join_permits(
    levels: &Levels,
    Admission { claims, grants }: &Admission,
    request: RequestHead,
    is_enforced: bool,
) -> Option<Arc<Permit>> {
    let first_level = levels.quotas.first()?;
    let outer_permit = request.extensions.get::<Arc<Permit>>();
    if let ([(_, permit)], None, true) = (&*grants.permits, outer_permit, is_enforced) {
        return Some(permit.clone());
    }
    let mut joined = JoinedPermits::default();
    outer_permit.into_iter().for_each(|permit| joined.push(permit.clone(), true));
    grants.permits.iter().for_each(|(_, permit)| joined.push(permit.clone(), is_enforced));
    if grants.permits.is_empty() {
        for (level, claim) in levels.quotas.iter().zip(&claims.quotas) {
            level
                .target
                .quotas
                .rates(&claim.key_bytes, |name, _| joined.uncharged_names.push(name));
        }
    }
    Some(Arc::new(joined.into_permit(&first_level.target.quotas)))
}

impl fmt::Debug for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retained").field("permit", &self.permit).finish_non_exhaustive()
    }
}
