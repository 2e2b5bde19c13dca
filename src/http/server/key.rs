//! What a request is limited by, and the types that say which keys a limit can take.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;

use crate::quotas::Quotas;

/// The key of a request, made with `into`: a `Key<IpAddr>` from an address, a `Key<str>` from a
/// `&str` or `String`, and a `Key<u64>` from a number.
///
/// It selects the same limit as that value does when a handler passes it to the limiter. For a
/// client's address, use [`client_address`](super::RateLimitLayer::client_address). Its `Debug`
/// form hides it.
///
/// ```
/// use tidegate::http::Key;
///
/// assert_eq!(format!("{:?}", Key::from("secret")), "Key(..)");
/// ```
pub struct Key<'a, K: ?Sized = str>(pub(super) AnyKey<'a>, PhantomData<fn(&K)>);

#[derive(Clone)]
pub(super) enum AnyKey<'a> {
    Address(IpAddr),
    Text(Cow<'a, str>),
    Number(u64),
}

impl AnyKey<'_> {
    pub fn into_owned(self) -> AnyKey<'static> {
        match self {
            Self::Address(address) => AnyKey::Address(address),
            Self::Text(text) => AnyKey::Text(text.into_owned().into()),
            Self::Number(number) => AnyKey::Number(number),
        }
    }
}

macro_rules! keys_from {
    ($($value:ty => $key:ty, $variant:ident;)*) => {$(
        impl<'a> From<$value> for Key<'a, $key> {
            #[inline]
            fn from(value: $value) -> Self {
                Self(AnyKey::$variant(value.into()), PhantomData)
            }
        }
    )*};
}

keys_from! {
    IpAddr => IpAddr, Address;
    &'a str => str, Text;
    String => str, Text;
    u64 => u64, Number;
}

impl<K: ?Sized> Clone for Key<'_, K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<K: ?Sized> fmt::Debug for Key<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// The `K` of a `Limit<K>` whose limiters all take a key of one type.
#[diagnostic::on_unimplemented(
    message = "these limiters have no key type in common",
    note = "set each limiter's key before joining them with `and`"
)]
pub trait TakesKey {
    type Key: ?Sized + 'static;
}

macro_rules! takes_key {
    ($($limit:ty => $key:ty),*) => {$(
        impl TakesKey for $limit {
            type Key = $key;
        }
    )*};
}

takes_key!(IpAddr => IpAddr, u64 => u64, str => str, Quotas => str);

/// The `K` of a `Limit<Self>` and a `Limit<Other>` together: what they have in common.
pub trait Join<Other: ?Sized> {
    type Common: ?Sized;
}

macro_rules! joins {
    ($($left:ty: $($common:ty),*;)*) => {$(
        joins!($left; [(), IpAddr, u64, str, Quotas] [$($common),*]);
    )*};
    ($left:ty; [$($right:ty),*] [$($common:ty),*]) => {$(
        impl Join<$right> for $left {
            type Common = $common;
        }
    )*};
}

joins! {
    // With: (), IpAddr, u64, str, Quotas.
    ():      (), (),     (),  (),  ();
    IpAddr:  (), IpAddr, (),  (),  ();
    u64:     (), (),     u64, (),  ();
    str:     (), (),     (),  str, str;
    Quotas:  (), (),     (),  str, Quotas;
}
