//! The gateway's file.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::Deserialize;
use tidegate::{Plan, Quotas};
use toml::Spanned;

/// The limits that count a completion's tokens. `requests` counts one for each.
pub const TOKEN_LIMITS: [&str; 2] = ["tokens", "monthly"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    plans: BTreeMap<String, Spanned<Plan>>,
    /// Any value, so that a mistake here is reported without quoting a key.
    customers: Spanned<toml::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    key: String,
    plan: String,
}

pub struct Customer {
    pub name: String,
    pub plan: Plan,
}

/// By the bytes of the API key, which is how a header holds it.
pub type Customers = HashMap<Vec<u8>, Customer>;

/// What is wrong, and where in the text.
struct Mistake(Range<usize>, String);

/// An error gives the line's number but never its text, which may hold a key.
pub fn parse(text: &str) -> Result<Customers, String> {
    let file = toml::from_str(text)
        .map_err(|error| Mistake(error.span().unwrap_or_default(), error.message().into()));
    file.and_then(check).map_err(|Mistake(span, message)| {
        let line = 1 + text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        format!("line {line}: {message}")
    })
}

fn check(File { plans, customers }: File) -> Result<Customers, Mistake> {
    for (name, plan) in &plans {
        let mistake = |message| Mistake(plan.span(), format!("the plan {name:?}: {message}"));
        let has = |wanted: &&str| plan.get_ref().limits().any(|(limit, _)| limit == *wanted);
        if let Some(missing) = TOKEN_LIMITS.iter().find(|limit| !has(limit)) {
            return Err(mistake(format!("it needs a limit named {missing:?}")));
        }
        // A rehearsal finds a mistake before any customer's plan has changed.
        Quotas::in_memory(plan.get_ref().clone(), 1).map_err(|error| mistake(error.to_string()))?;
    }
    let mistake = |message| Mistake(customers.span(), message);
    let entries = customers.get_ref().clone().try_into::<BTreeMap<String, Entry>>();
    let entries = entries.map_err(|_| {
        mistake(r#"write each customer as name = { key = "..", plan = ".." }"#.into())
    })?;
    let mut by_key = Customers::new();
    for (name, Entry { key, plan }) in entries {
        let mistake = |message| mistake(format!("the customer {name:?} {message}"));
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            // Clients disagree on how to send anything else in a header.
            return Err(mistake("needs a key of ASCII letters, digits and punctuation"));
        }
        let plan = plans.get(&plan).ok_or_else(|| mistake("is on a plan that is not here"))?;
        let customer = Customer { name: name.clone(), plan: plan.get_ref().clone() };
        if by_key.insert(key.into(), customer).is_some() {
            return Err(mistake("has another customer's key"));
        }
    }
    Ok(by_key)
}
