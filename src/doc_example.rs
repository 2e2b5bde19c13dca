//! The frame around the short examples in the docs.

/// An example with a `limiter`, or with `keyed` a table of `users`, of 10 a second.
/// With `async` it runs on paused tokio time.
macro_rules! example {
    (async keyed $($line:literal),+) => {
        example!(@async concat!("let users = Keyed::<str>::new(policy, 1_000)?;\n", $($line, "\n"),+))
    };
    (async $($line:literal),+) => {
        example!(@async concat!("let limiter = Limiter::new(policy)?;\n", $($line, "\n"),+))
    };
    (keyed $($line:literal),+) => {
        example!(@frame "# fn main()", concat!(
            "let users = Keyed::<str, _, _>::with_clock(policy, 1_000, ManualClock::new())?;\n",
            $($line, "\n"),+
        ))
    };
    ($($line:literal),+) => {
        example!(@frame "# fn main()", concat!(
            "let limiter = Limiter::with_clock(policy, ManualClock::new())?;\n",
            $($line, "\n"),+
        ))
    };
    (@async $body:expr) => {
        example!(@frame "# #[tokio::main(flavor = \"current_thread\", start_paused = true)]\n# async fn main()", $body)
    };
    (@frame $main:literal, $body:expr) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::*};\n",
            $main,
            " -> Result<(), Box<dyn std::error::Error>> {\n",
            "let policy = TokenBucket::new(Rate::per_second(10));\n",
            $body,
            "# Ok(()) }\n```"
        )
    };
}
