//! Several limits, all or nothing.

use std::thread;

use fastrand::Rng;
use tidegate::{Claim, Combined, Denied, FixedWindow, Granted, Limiter, Rate, TokenBucket};

use crate::common::{bucket, keyed, limiter, millis, policies, secs, wait};

#[test]
fn denial_by_one_limit_spends_none_of_the_other() {
    let (slow, clock) = limiter(TokenBucket::new(Rate::per_minute(2)));
    let fast = Limiter::with_clock(bucket(1, 1), clock.clone()).unwrap();
    let passes = [0, 0, 1].map(|second| {
        clock.set(secs(second));
        Combined::new([slow.claim(1), fast.claim(1)]).try_acquire().is_ok()
    });
    assert_eq!(passes, [true, false, true]);
}

#[test]
fn limits_on_different_clocks_each_keep_their_own_time() {
    let (real, (simulated, clock)) = (Limiter::new(bucket(1, 9)).unwrap(), limiter(bucket(1, 2)));
    let orders = [[real.claim(1), simulated.claim(1)], [simulated.claim(1), real.claim(1)]];
    let passes = || orders.map(|claims| Combined::new(claims).try_acquire().is_ok());
    assert_eq!([passes(), passes()], [[true, true], [false, false]]);
    clock.advance(secs(1));
    assert_eq!(passes(), [true, false]);
}

#[test]
fn denial_names_the_max_wait_and_a_grant_the_least_remaining() {
    let ((second, _), (minute, _)) =
        (limiter(bucket(10, 10)), limiter(FixedWindow::new(Rate::per_minute(12))));
    let (open, _) = keyed(bucket(100, 100), 1);
    let forward = Combined::new([second.claim(8), open.claim(&1, 8), minute.claim(8)]);
    let granted = forward.try_acquire().unwrap();
    assert_eq!((granted.index(), granted.remaining()), (0, 2));
    let backward = Combined::new([minute.claim(8), open.claim(&1, 8), second.claim(8)]);
    for (claims, index) in [(forward, 2), (backward, 0)] {
        let denied = claims.try_acquire().unwrap_err();
        assert_eq!((denied.index(), denied.retry_after()), (index, Some(secs(60))));
    }
    assert_eq!(wait(Combined::new([minute.claim(8), second.claim(11)]).acquire_blocking()), None);
    assert_eq!(open.available(&1), 92);
    let granted = Combined::new([open.claim(&1, 1), minute.claim(1)]).try_acquire().unwrap();
    assert_eq!((granted.index(), granted.remaining()), (1, 3));
}

#[test]
fn claims_on_one_limit_add_up() {
    let (users, _) = keyed(bucket(1, 10), 2);
    assert_eq!(wait(Combined::new([users.claim(&1, 6), users.claim(&1, 5)]).try_acquire()), None);
    assert!(Combined::new([users.claim(&1, u64::MAX); 2]).try_acquire().is_err());
    Combined::new([users.claim(&1, 3), users.claim(&2, 9), users.claim(&1, 4)])
        .try_acquire()
        .unwrap();
    assert_eq!([users.available(&1), users.available(&2)], [3, 1]);
}

#[test]
fn no_claims_always_pass() {
    let nothing = Combined::new(Vec::<Claim>::new());
    assert!(nothing.try_acquire().is_ok() && nothing.acquire_blocking().is_ok());
}

#[test]
fn any_mix_of_policies_is_all_or_nothing() {
    let (rng, (first, clock)) = (&mut Rng::with_seed(1), limiter(policies(Rate::per_second(9))[0]));
    let others = policies(Rate::per_second(12))
        .map(|policy| Limiter::with_clock(policy, clock.clone()).unwrap());
    let limiters = Vec::from_iter(others.into_iter().chain([first]));
    let available = || Vec::from_iter(limiters.iter().map(Limiter::available));
    for _ in 0..3_000 {
        clock.advance(millis(rng.u64(..300)));
        let (before, costs) = (available(), Vec::from_iter(limiters.iter().map(|_| rng.u64(..6))));
        let claims = Combined::new(Vec::from_iter(
            limiters.iter().zip(&costs).map(|(limiter, cost)| limiter.claim(*cost)),
        ));
        let after: Option<Vec<_>> =
            before.iter().zip(&costs).map(|(had, cost)| had.checked_sub(*cost)).collect();
        let peeked = claims.peek();
        assert_eq!((claims.try_acquire(), peeked.is_ok()), (peeked, after.is_some()));
        assert_eq!(available(), after.unwrap_or(before));
    }
}

/// Callers that are generic over the claims can return the future, and spawn it.
#[test]
fn future_borrows_only_the_claims_and_is_send() {
    fn wait<'a, T: AsRef<[Claim<'a>]>>(
        all: &Combined<T>,
    ) -> impl Future<Output = Result<Granted, Denied>> {
        all.acquire()
    }
    fn call<T>(all: &T, operation: impl AsyncFn(&T) -> Result<Granted, Denied>) -> u64 {
        futures_executor::block_on(operation(all)).unwrap().remaining()
    }
    let limiter = Limiter::new(TokenBucket::new(Rate::per_day(5))).unwrap();
    let all = Combined::new([limiter.claim(2)]);
    let future = wait(&all);
    let granted = thread::scope(|scope| scope.spawn(|| futures_executor::block_on(future)).join());
    assert_eq!((granted.unwrap().unwrap().remaining(), call(&all, Combined::acquire)), (3, 1));
}
