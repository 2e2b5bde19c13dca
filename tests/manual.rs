//! Runs the examples in the README and the manual.

#![cfg(doctest)]

macro_rules! pages {
    ($($name:ident $page:literal $(if $needs:meta)?,)*) => {$(
        $(#[cfg($needs)])?
        #[doc = include_str!($page)]
        mod $name {}
    )*};
}

pages! {
    readme "../README.md",
    choosing "../docs/choosing.md",
    config "../docs/config.md" if all(feature = "serde", feature = "time-zones"),
    quotas "../docs/quotas.md",
    governor "../docs/governor.md",
    overload "../docs/overload.md" if feature = "tower",
    waiting "../docs/waiting.md" if feature = "tokio",
    bandwidth "../docs/bandwidth.md" if feature = "tokio",
    testing "../docs/testing.md" if feature = "tokio",
    client "../docs/client.md" if all(feature = "reqwest", feature = "redis"),
    servers "../docs/servers.md" if all(feature = "tower", feature = "serde"),
}
