//! Any text, as a rate and as a policy in JSON.

#![no_main]

#[path = "../properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|text: &str| {
    properties::check_rate(text);
    properties::check_policy(text);
});
