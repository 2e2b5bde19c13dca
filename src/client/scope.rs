//! Infers which requests belong to a partition of a limit.
//!
//! An upstream names the partition (`pk`) of each response, but not how it derives that from the
//! request. A scope therefore starts as one request's attributes, and each attribute becomes a
//! wildcard once two requests that differ in it are reported under the same partition.

use std::hash::BuildHasher;

use http::{HeaderMap, Method};

const ATTRIBUTE_COUNT: usize = 8;
const CREDENTIAL_HEADERS: [&str; 4] = ["authorization", "cookie", "x-api-key", "api-key"];

/// The hashes of a request's attributes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fingerprint([u64; ATTRIBUTE_COUNT]);

impl Fingerprint {
    pub fn new(
        hasher: &impl BuildHasher,
        method: &Method,
        (path, query): (&str, Option<&str>),
        headers: &HeaderMap,
    ) -> Self {
        let hash_headers = |is_credential| {
            let selected = (headers.iter())
                .filter(|(name, _)| CREDENTIAL_HEADERS.contains(&name.as_str()) == is_credential);
            // The sum is independent of the order of the headers.
            selected.fold(0, |sum, header| hasher.hash_one(header).wrapping_add(sum))
        };
        let mut segments = path.trim_start_matches('/').splitn(4, '/');
        let mut hash_segment = || hasher.hash_one(segments.next());
        Self([
            hash_headers(false),
            hash_headers(true),
            hasher.hash_one(method),
            hasher.hash_one(query),
            hash_segment(),
            hash_segment(),
            hash_segment(),
            hash_segment(),
        ])
    }

    /// Identifies the method, the URL and the credentials.
    pub fn route(&self) -> RouteId {
        RouteId(self.0[1..].iter().fold(0, |combined, hash| combined.rotate_left(9) ^ hash))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RouteId(u64);

/// A pattern over fingerprints, in which `None` is a wildcard. The default matches every request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scope([Option<u64>; ATTRIBUTE_COUNT]);

impl Scope {
    pub fn from_request(request: &Fingerprint) -> Self {
        Self(request.0.map(Some))
    }

    pub fn contains(&self, request: &Fingerprint) -> bool {
        self.0.iter().zip(request.0).all(|(expected, hash)| expected.is_none_or(|e| e == hash))
    }

    pub fn widen_to(&mut self, request: &Fingerprint) {
        for (expected, hash) in self.0.iter_mut().zip(request.0) {
            expected.take_if(|expected| *expected != hash);
        }
    }
}
