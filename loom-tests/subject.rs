//! The limiters under test, driven through their public methods.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::call::{Operation, Reply};
use super::clock::ScriptedClock;
use super::race::Race;
use crate::limiter::waiting::ClaimWaiter;
use crate::units::Nanos;
use crate::wait::Progress;
use crate::wait::queue::Caller;
use crate::{AnyPolicy, Changeable, Combined, Keyed, Limiter, Policy, Reservation, WhenFull};

pub trait Subject: Send + Sync {
    fn call(&self, target: usize, operation: Operation) -> Reply;
}

pub fn limiter(policy: AnyPolicy) -> Race {
    limiters([policy])
}

pub fn limiters<const N: usize>(policies: [AnyPolicy; N]) -> Race {
    Race::new(policies, move |clock| Limiters::new(&policies, &clock))
}

pub fn changeable_limiter(policy: AnyPolicy) -> Race {
    Race::new(policy, move |clock| Changing(Limiters::new(&[Changeable(policy)], &clock)))
}

/// Keys from this number on have their home in the second of two groups; others in the first.
pub const SECOND_GROUP: usize = 100;

/// A table of exactly `slots` slots, in groups of two.
pub fn keyed(policy: AnyPolicy, slots: usize) -> Race {
    Race::new(policy, move |clock| Keys::new(policy, slots, WhenFull::Evict, clock))
}

pub fn refusing(policy: AnyPolicy) -> Race {
    Race::new(policy, move |clock| Keys::new(policy, 2, WhenFull::Refuse, clock))
}

pub fn changeable_keyed(policy: AnyPolicy) -> Race {
    changeable_table(policy, WhenFull::Evict)
}

pub fn changeable_table(policy: AnyPolicy, when_full: WhenFull) -> Race {
    Race::new(policy, move |clock| Changing(Keys::new(Changeable(policy), 2, when_full, clock)))
}

/// The methods that `Limiter` and `Keyed` have in common.
macro_rules! call {
    ($limiter:expr, $operation:expr $(, $key:expr)?) => {
        match $operation {
            Operation::Acquire(cost) => $limiter.try_acquire($($key,)? cost).into(),
            Operation::TakeUpTo(max_tokens) => $limiter.take_up_to($($key,)? max_tokens).into(),
            Operation::Charge(cost) => $limiter.charge($($key,)? cost).into(),
            Operation::Refund(amount) => $limiter.refund($($key,)? amount).into(),
            Operation::Reset => $limiter.reset($($key)?).into(),
            Operation::Peek(cost) => $limiter.peek($($key,)? cost).into(),
            Operation::Available => $limiter.available($($key)?).into(),
            operation => panic!("this subject has no {operation:?}"),
        }
    };
}

struct Limiters<P: Policy> {
    limiters: Vec<Arc<Limiter<P, ScriptedClock>>>,
    reservations: Mutex<Vec<Option<Reservation<'static>>>>,
    waiter: Mutex<Option<ClaimWaiter<'static>>>,
}

impl<P: Policy> Limiters<P> {
    fn new(policies: &[P], clock: &ScriptedClock) -> Self {
        let build = |policy: &P| Arc::new(Limiter::with_clock(*policy, clock.clone()).unwrap());
        let limiters = policies.iter().map(build).collect();
        Self { limiters, reservations: Mutex::default(), waiter: Mutex::default() }
    }
}

impl<P: Policy> Subject for Limiters<P> {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        let limiter = &self.limiters[target];
        match operation {
            Operation::Reserve(cost) => {
                // Leaked, because a reservation borrows its limiter and outlives this call.
                let limiter = Box::leak(Box::new(Arc::clone(limiter)));
                limiter.reserve(cost, Duration::MAX).map_or_else(Reply::Denied, |reservation| {
                    let delay = reservation.delay();
                    self.reservations.lock().unwrap().push(Some(reservation));
                    Reply::Reserved(delay)
                })
            }
            Operation::Cancel(index) => {
                let reservation = self.reservations.lock().unwrap()[index].take();
                reservation.unwrap().cancel();
                Reply::Done
            }
            Operation::Wait(cost) => {
                let claim = Box::leak(Box::new(Arc::clone(limiter))).claim(cost);
                let mut waiter = ClaimWaiter::join(claim, Nanos::NEVER, Caller::Future).unwrap();
                assert!(matches!(waiter.advance(Waker::noop()), Progress::Paused(_)));
                *self.waiter.lock().unwrap() = Some(waiter);
                Reply::Done
            }
            Operation::StopWaiting => {
                let waiter = self.waiter.lock().unwrap().take();
                drop(waiter.unwrap());
                Reply::Done
            }
            Operation::AcquireBoth(cost) => {
                let claims = [limiter.claim(cost), self.limiters[1 - target].claim(cost)];
                Combined::new(claims).try_acquire().into()
            }
            operation => call!(limiter, operation),
        }
    }
}

struct Keys<P: Policy>(Keyed<(usize, u32), P, ScriptedClock>);

impl<P: Policy> Keys<P> {
    fn new(policy: P, slots: usize, when_full: WhenFull, clock: ScriptedClock) -> Self {
        Self(Keyed::with_clock(policy, slots, clock).unwrap().when_full(when_full))
    }
}

impl<P: Policy> Subject for Keys<P> {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        // Each table has its own seed, but a model must repeat itself: so pick a key by its home.
        let mut keys = (0..).map(|salt| (target, salt));
        let key =
            keys.find(|key| (self.0.hash(key).0 < 1 << 63) == (target < SECOND_GROUP)).unwrap();
        call!(self.0, operation, &key)
    }
}

struct Changing<S>(S);

impl Subject for Changing<Limiters<Changeable<AnyPolicy>>> {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        match operation {
            Operation::SetPolicy(policy) => {
                self.0.limiters[target].set_policy(policy).map(Reply::from).unwrap()
            }
            operation => self.0.call(target, operation),
        }
    }
}

impl Subject for Changing<Keys<Changeable<AnyPolicy>>> {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        match operation {
            Operation::SetPolicy(policy) => self.0.0.set_policy(policy).map(Reply::from).unwrap(),
            operation => self.0.call(target, operation),
        }
    }
}
